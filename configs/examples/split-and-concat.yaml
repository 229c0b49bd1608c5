# Cut fused tensors apart, and fuse others.
rules:
  - from: "blocks.{i:int}.qkv.{p}"
    split: {axis: 0}                     # equal parts, one for each name
    to: ["l{i}.q.{p}", "l{i}.k.{p}", "l{i}.v.{p}"]
  - from: "head.fc.{p}"
    split: {axis: 0, sizes: [4, 1]}
    to: ["box.{p}", "score.{p}"]
  - from: ["blocks.{i:int}.gate.{p}", "blocks.{i:int}.up.{p}"]
    concat: {axis: 0}                    # joins the tensors whose captures are equal
    to: "l{i}.gate_up.{p}"
unmatched: drop
