# Llama 3 8B: 8,030,261,248 parameters, on 8 H100s or any multiple of 8 up to 512.

run:
  steps: 10000

model:
  vocab_size: 128256
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn: 14336
  rope_base: 5e5
  norm_epsilon: 1e-5
  scan: true

data:
  train: ???
  tokenizer: meta-llama/Meta-Llama-3-8B
  seq_len: 8192
  batch_size: 512
  microbatches: 64

precision:
  recipe: mxfp8

optimizer:
  lr: 3e-4
  warmup_steps: 2000
  final_lr_fraction: 0.1

mesh:
  fsdp: 8
