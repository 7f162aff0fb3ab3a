"""The model families that a config can name."""
