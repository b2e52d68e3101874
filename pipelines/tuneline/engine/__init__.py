"""Running a model on examples: packed or padded, to score, to train and to generate.

Shapes: T tokens in a packed row, K keys gathered for it, S tokens in the loss, N examples, C completions, L the length
of one example, D the model's width, H heads of width W, V outputs (the vocabulary, or the labels).
"""
