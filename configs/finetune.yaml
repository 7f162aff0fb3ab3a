# Goes on training a Hugging Face model in MXFP8. The model brings its sizes and its tokenizer.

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
