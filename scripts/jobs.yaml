# A job list to copy:  weightport batch scripts/jobs.yaml -o weights
# `model`, `config` and `like` are relative to this file; `output` is relative to the output folder.

defaults:
  layout: pytorch

jobs:
  # A file, a folder, a glob or hf://owner/repo/path.onnx.
  - ../examples/arcface/*.onnx

  - model: ../examples/arcface/arcface_r50_narrow.onnx
    layout: mlx
    format: npz
    dtype: float16

  - model: ../examples/arcface/arcface_r50_narrow.onnx
    output: flax/model.safetensors
    layout: flax
    max_shard_size: 500kB
