# `bench_dense` with three quarters of its MLPs' weight blocks removed after the first step.

base: bench_dense

sparsity:
  target: 0.75
  end: 1
