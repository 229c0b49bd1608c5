# A regular expression, for what patterns cannot say. `to` refers to its groups by name or by number.
rules:
  - regex: 'blocks\.(?P<i>\d+)\.(gate|up)\.weight'
    to: "mlp{i}/{2}"
unmatched: drop
