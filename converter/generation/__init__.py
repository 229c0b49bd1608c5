"""Writes a model's source from its float graph.

- `lowering` turns ONNX's operators into a small set of `primitives`, and works shape arithmetic out.
- `passes` finds idioms and stock layers, expands what the framework lacks, and arranges the axes.
- `source` spells the result with the framework's table, finds repeated blocks, names things and prints.
- `proving` runs what was written beside onnxruntime.
"""
