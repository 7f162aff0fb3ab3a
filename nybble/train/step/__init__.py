"""The compiled training and evaluation steps."""
