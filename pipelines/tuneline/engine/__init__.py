"""Packed batches, attention, losses and the training loop."""
