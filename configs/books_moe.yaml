# `books_50m` with an MoE layer of 16 experts in each block, as many active parameters per token, and half the steps:
#
#   nybble train books_moe 'data.train=books/train-*.jsonl.xz' data.valid=books/valid.jsonl.xz

base: books_50m

run:
  steps: 650

model:
  ffn: 384
  moe:
    experts: 16
    top_k: 4

optimizer:
  warmup_steps: 65

validation:
  every: 325
