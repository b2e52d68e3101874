"""Trees of tokens as one row with no padding, and a stock model's attention and head on that row."""
