# Written by `weightport match`. Each comment is the evidence for its pairing.
layout: pytorch
dtype: float32
layers:
  GRU#0: rnn  # its place in the module tree. its place in the module tree; is the backward
  GRU#1: {name: rnn, stack_index: 1}  # its place in the module tree. its place in the module tree; is the backward
  MatMul#0: head  # the only one of its kind and shape
  11: {drop: true}  # a mask, an index or a fixed number
  26: {drop: true}  # a mask, an index or a fixed number
