"""Loading, quantizing, adapting, merging and saving models."""
