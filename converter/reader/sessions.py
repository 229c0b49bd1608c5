"""How onnxruntime is asked about a model."""

from __future__ import annotations

from typing import Any

_FATAL_ONLY = 4


def session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The graph as written is the truth: some optimisations approximate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # One run does not repay a second copy of the weights, and idle threads would slow the other model.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = False
    return options
