"""What is minimised, as pure functions of a model's outputs. Shapes are as in `tuneline.engine`."""
