# Four blocks of gpt-oss-20b on random tokens, to measure a step's speed on one 80 GB GPU.

base: bench_moe

model:
  architecture: gpt_oss
  width: 2880
  heads: 64
  kv_heads: 8
  head_dim: 64
  ffn: 2880
  window: 128
  moe:
    experts: 32
    top_k: 4
