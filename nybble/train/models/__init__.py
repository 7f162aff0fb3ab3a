"""Building the model that a config describes, from the family that it names."""
