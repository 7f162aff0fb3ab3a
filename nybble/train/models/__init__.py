"""The families of models, one file each, and building the model that a config describes."""
