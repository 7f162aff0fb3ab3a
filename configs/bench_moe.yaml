# Four blocks of Qwen3-30B-A3B on random tokens, to measure a step's speed on one 80 GB GPU.

base: bench_dense

model:
  width: 2048
  layers: 4
  kv_heads: 4
  ffn: 768
  moe:
    experts: 128
    top_k: 8

data:
  seq_len: 4096
  batch_size: 4
