"""Reading and writing models in the layout of Hugging Face's transformers: the part that all families share."""
