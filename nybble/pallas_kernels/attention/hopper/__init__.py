"""FlashAttention-style kernels for Hopper, in 16 bits and in FP8, with their tile sizes."""
