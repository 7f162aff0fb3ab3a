# Fine-tunes a Hugging Face model in MXFP8. The sizes and the tokenizer come from that model.

model:
  init_from: ???
  scan: true

data:
  train: ???
  seq_len: 1024
  batch_size: 8

optimizer:
  lr: 5e-5
  warmup_steps: 20
  weight_decay: 0
