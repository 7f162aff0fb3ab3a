# A small MXFP8 model that learns Python from the interpreter's own standard library, as bytes.
# It needs no download and no GPU.

run:
  steps: 400

model:
  width: 128
  layers: 2
  heads: 4
  ffn: 256
  dtype: float32  # CPUs compute faster in float32 than in bfloat16.

data:
  train: builtin:stdlib-train
  valid: builtin:stdlib-valid
  tokenizer: bytes
  seq_len: 64
  batch_size: 16

precision:
  recipe: mxfp8

optimizer:
  lr: 4e-3
  warmup_steps: 20
  schedule: stable_decay

validation:
  every: 100
  batches: 32

checkpoint:
  every: 200

log:
  every: 20
  sample_tokens: 63  # With the token that starts the sample, this fills one sequence.
