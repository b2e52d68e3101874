"""Using a model: predictions, vectors, text and a look inside."""
