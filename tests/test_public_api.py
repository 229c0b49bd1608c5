"""The public API. A change here is a change for users: an upgrade step belongs in CHANGELOG.md."""

import inspect

import pytest

import converter

CLASSES = """
Batch ConfigError Contents Conversion ConversionError DType Diff Generation Graph Inspection JobResult Match
MatchError MissingExtraError Model ModelError Node OutputError Refit Tensor TensorDiff ValueInfo
Verification WeightportError Writer
"""
PORTING = "inputs=None, shapes=None, outputs=None, allow_missing=None, proof=True"
FILLING = PORTING.replace("proof", "calibrate=None, proof")
FUNCTIONS = {
    "batch": "(inputs, output, *, jobs=None, executor=None, scheduler=None, config=None, layout=None, "
    "like=None, dtype=None, dequantize=None, fold_batchnorm=None, batchnorm_epsilon=None, "
    "format=None, max_shard_size=None, trial_inputs=None, shapes=None, outputs=None, "
    "allow_missing=None, proof=True, dry_run=False, force=False, progress=None)",
    "convert": "(model, output=None, *, config=None, layout=None, like=None, dtype=None, dequantize=None, "
    "fold_batchnorm=None, batchnorm_epsilon=None, format=None, max_shard_size=None, "
    f"{FILLING}, dry_run=False, report=None, force=False, progress=None, search_progress=None)",
    "diff": "(a, b, *, atol=0.0, rtol=0.0, ignore_dtype=False)",
    "generate": "(model, output, *, layout, dtype=None, inputs=None, shapes=None, proof=True, force=False, "
    "progress=None)",
    "inspect": "(source, pattern=None)",
    "load": "(source, external_data=None)",
    "load_into": f"(target, model, *, config=None, {FILLING}, progress=None)",
    "match": "(model, like, output=None, *, config=None, layout=None, batchnorm_epsilon=None, "
    f"{PORTING}, force=False, progress=None)",
    "refit": "(model, weights, output, *, config=None, layout=None, like=None, dtype=None, dequantize=None, "
    f"fold_batchnorm=None, batchnorm_epsilon=None, {PORTING}, dry_run=False, force=False, progress=None, "
    "search_progress=None)",
    "verify": "(onnx, model, weights=None, *, inputs=None, shapes=None, outputs=None, "
    "seed=0, atol=None, rtol=None)",
}


def test_the_exported_names():
    assert sorted(converter.__all__) == sorted([*CLASSES.split(), *FUNCTIONS, "__version__"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures(name):
    parameters = inspect.signature(getattr(converter, name)).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(plain) == FUNCTIONS[name]


@pytest.mark.parametrize("name", [*CLASSES.split(), *FUNCTIONS])
def test_everything_is_documented(name):
    assert getattr(converter, name).__doc__


def test_one_exception_catches_all_of_ours():
    errors = [getattr(converter, name) for name in CLASSES.split() if name.endswith("Error")]
    assert all(issubclass(error, converter.WeightportError) for error in errors)
