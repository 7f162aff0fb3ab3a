"""Block and 2:4 sparsity: the storage format, and the rules that choose what to keep."""
