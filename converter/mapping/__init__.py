"""From a model and a config to a Plan: which tensors are written, under which names."""
