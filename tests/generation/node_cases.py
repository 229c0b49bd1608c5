"""ONNX's own test cases for its operators, through `generate`.

Each is tried as it is, and with every input but the first as an initializer, which is how real files give
weights and settings. It passes if at least one form is written, and every form that is written is right.
"""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

import converter
from tests.generation.generated import generated, outputs

PASSED, REFUSED = "passed", "refused"


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def _plain(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _forms(case):
    given = [_plain(value) for value in case.data_sets[0][0]]
    yield case.model, given
    if len(given) > 1 and all(isinstance(value, np.ndarray | np.generic) for value in given):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for value, array in zip(model.graph.input[1:], given[1:]):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
        del model.graph.input[1:]
        yield model, given[:1]


def _require_equal(got, wanted, case):
    if isinstance(wanted, list):
        for one, other in zip(got, wanted, strict=True):
            _require_equal(one, _plain(other), case)
        return
    wanted = np.asarray(wanted)
    assert got.shape == wanted.shape, f"shape {got.shape}, not {wanted.shape}"
    if wanted.dtype.kind in "biu":
        assert (got.dtype == bool) == (wanted.dtype == bool) and got.dtype.kind in "biu", f"type {got.dtype}"
        np.testing.assert_array_equal(got, wanted)
        return
    # Half precision is computed as float32, so the cases' own results are the rougher.
    rtol, atol = {"float16": (4e-3, 4e-3), "bfloat16": (3e-2, 3e-2)}.get(wanted.dtype.name, (case.rtol, 1e-5))
    assert got.dtype.kind == "f", f"type {got.dtype}"
    np.testing.assert_allclose(got, wanted.astype(np.float64), rtol, atol)


def verdict(case, layout, folder):
    """Raises an error if the generated model is wrong."""
    result = REFUSED
    for model, given in _forms(case):
        try:
            _, module = generated(model, folder, layout, proof=False)
        except converter.ConversionError:
            continue
        got, wanted = outputs(layout, module["load"](), given), list(case.data_sets[0][1])
        if any(node.op_type.startswith("Random") for node in model.graph.node):
            got, wanted = ([np.zeros_like(array) for array in side] for side in (got, wanted))
        _require_equal(got, wanted, case)
        result = PASSED
    return result
