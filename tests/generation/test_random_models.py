"""Random chains of operations give onnxruntime's outputs, at other sizes and in batches too."""

import numpy as np
import pytest

from tests.generation.generated import generated, outputs
from tests.generation.graphs import assert_close, random_model, truth

# JAX compiles each operation anew for each shape.
SEEDS = {"pytorch": 60, "mlx": 40, "flax": 4, "keras": 4}


def check(layout, seed, folder):
    rng = np.random.default_rng(seed)
    model, sample = random_model(rng)
    result, module = generated(model, folder, layout, proof=False)
    loaded = module["load"]()
    assert_close(outputs(layout, loaded, [sample]), truth(model, [sample]))
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        larger = rng.normal(size=(2, 4, *(size + 3 for size in sample.shape[2:]))).astype(np.float32)
        try:
            wanted = truth(model, [larger])
        except Exception:  # The graph has fixed a size of its own.
            return
        assert_close(outputs(layout, loaded, [larger]), wanted)
    elif not result.batch_is_fixed:
        samples = [sample, rng.normal(size=sample.shape).astype(np.float32)]
        together = outputs(layout, loaded, [np.concatenate(samples)])
        for got, *alone in zip(together, *(truth(model, [each]) for each in samples)):
            (axis,) = [at for at, (one, other) in enumerate(zip(got.shape, alone[0].shape)) if one != other]
            assert_close([got], [np.concatenate(alone, axis)])


@pytest.mark.parametrize(
    ("layout", "seed"), [(name, seed) for name, count in SEEDS.items() for seed in range(count)]
)
def test_a_random_model_gives_what_onnxruntime_gives(layout, seed, tmp_path):
    check(layout, seed, tmp_path)
