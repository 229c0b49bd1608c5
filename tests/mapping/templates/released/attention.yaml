# Written by `weightport match`. Each comment is the evidence for its pairing.
layout: pytorch
dtype: float32
layers:
  MatMul#0: qkv.query  # its place in the module tree; is the query
  MatMul#1: qkv.key  # its place in the module tree; is the key
  MatMul#2: qkv.value  # its place in the module tree; is the value
  LayerNormalization#0: norm  # the only one of its kind and shape
  1: position  # the only one of its shape
rules:
  - {from: [qkv.query.bias, qkv.key.bias, qkv.value.bias], concat: {axis: 0}, to: qkv.bias}
  - {from: [qkv.query.weight, qkv.key.weight, qkv.value.weight], concat: {axis: 0}, to: qkv.weight}
