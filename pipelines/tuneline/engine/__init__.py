"""Packed batches, attention, losses and the training loop.

Shapes: T tokens in a packed row, K keys gathered for it, S scored positions, N examples, L the length of one example,
D the model's width, H heads of width W, V outputs (the vocabulary, or the labels).
"""
