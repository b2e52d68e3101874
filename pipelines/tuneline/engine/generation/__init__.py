"""The generator: sampling, and the KV cache that it decodes with."""
