"""Attention kernels for Blackwell, on `tcgen05`. No GPU has run them: they are interpreted and compiled."""
