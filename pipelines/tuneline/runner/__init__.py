"""The order of stages, their fingerprints and the run folder."""
