"""Runs a port backwards, into the ONNX file. It names no framework.

1. `parting` gives each reader of a merged tensor its own copy, and the port is found on that model.
2. The tuned values, checked by `keys`, become `goals`. `stated` makes them without a run, with `norms` for
   restored batch norms. `traced` makes them from a live model's tape, with `refolding` and `chains`;
   a generated model needs no tape.
3. `solving` finds the stored tensors that meet the goals: by `streaming` where the steps allow it, and
   otherwise by `fitting`, which is `undoing` and `requantising`, checked by running the steps forwards.
   `copies` sees to the tensors that the port never read.
4. `writing` makes the new files, by `splicing` what `encoding` gives into the `places` of the old.

`calibration` prepares the way there: from `samples`, it gives restored batch norms statistics to train with.
A plain refit needs no numpy, so nothing is imported here.
"""
