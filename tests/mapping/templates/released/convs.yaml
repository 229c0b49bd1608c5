# Written by `weightport match`. Each comment is the evidence for its pairing.
layout: pytorch
dtype: float32
layers:
  Conv#0: {name: 0, bias: false, batchnorm: 1}  # the only one of its kind and shape. batch norm: its place in the module tree
  Conv#1: {name: 3, bias: false, batchnorm: 4}  # the only one of its kind and shape. batch norm: its place in the module tree
  Gemm#0: 7  # the only one of its kind and shape
