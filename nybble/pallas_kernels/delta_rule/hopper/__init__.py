"""The gated delta rule's kernels for Hopper."""
