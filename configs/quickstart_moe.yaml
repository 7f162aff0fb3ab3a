# The quickstart with an MoE layer of eight experts in each block. It needs no download and no GPU.

base: quickstart

model:
  ffn: 128
  moe:
    experts: 8
    top_k: 2
