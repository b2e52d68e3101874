"""The training loop, and what surrounds it: steps, micro-batches, checkpoints, memory and CUDA graphs."""
