"""The two ends of a model, whose vocabulary may be split: the embedding lookup, and the head with its losses."""
