# books_50m with Gated DeltaNet in three of every four blocks, as in Qwen3.5:
#
#   nybble train books_hybrid 'data.train=books/train-*.jsonl.xz' data.valid=books/valid.jsonl.xz

base: books_50m

model:
  architecture: qwen3_5
  rotary_fraction: 0.25
  options:
    linear_heads: 4
    linear_key_heads: 4
