# Rename and drop. A pattern matches a whole name, and the first rule that matches wins.
rules:
  - drop: "head.{rest:**}"               # {x:**} is anything
  - from: "blocks.{i:int}.{part}.{p}"    # {i:int} is digits, and {x} is one segment
    to: "layers.{i}.{part}_proj.{p}"
  - from: 0123                           # a name, not a number
    to: patch.weight
  - from: "pooler.{p}"
    to: "pool.{p}"
    optional: true                       # otherwise, a rule that matches nothing is an error
unmatched: keep                          # or drop, or error
