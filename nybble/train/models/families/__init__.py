"""The built-in families of models, one file each, and what several of them share."""
