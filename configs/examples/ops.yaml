# Every op. They run in order; without `to`, a tensor keeps its name.
rules:
  - from: 0123
    ops: [{flip: [2, 3]}, {rearrange: "o i h w -> (h w i) o"}]
  - from: position
    ops: [{squeeze: [0]}, {slice: {axis: 0, start: 1}}, {cast: float16}]
  - from: head.fc.weight
    ops: [{transpose: [1, 0]}, {unsqueeze: [0, 1]}]
  - from: "blocks.{i:int}.qkv.weight"
    ops: [{rearrange: {pattern: "(three h d) i -> three i h d", three: 3, h: 2}}]
  - from: "blocks.{i:int}.qkv.bias"
    ops: [{reshape: [3, 2, -1]}]
unmatched: drop
