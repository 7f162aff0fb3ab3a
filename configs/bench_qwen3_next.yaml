# Four blocks of Qwen3-Next-80B-A3B, with 128 experts, on random tokens, to measure a step's speed on one 80 GB GPU.

base: bench_moe

model:
  architecture: qwen3_next
  heads: 16
  kv_heads: 2
  head_dim: 256
  ffn: 512
  rotary_fraction: 0.25
  moe:
    top_k: 10
