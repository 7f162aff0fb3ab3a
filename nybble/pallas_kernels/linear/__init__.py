"""A linear layer's three matmuls on one device: dense, grouped or block-sparse."""
