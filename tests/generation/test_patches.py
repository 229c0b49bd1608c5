"""`Col2Im`, which is how `fold` is exported."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import converter
from tests.generation.generated import LAYOUTS, generated, outputs
from tests.generation.graphs import Graph, assert_close, truth


def folding(batch, columns, image, block, **settings):
    graph = Graph()
    return graph.model(graph.Col2Im(graph.input("x", [batch, *columns]), image, block, **settings))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_patches_are_summed_for_any_batch(layout, rank, tmp_path):
    rng = np.random.default_rng([rank, LAYOUTS.index(layout)])
    block, strides, dilations = rng.integers(1, 4, (3, rank))
    image, pads = rng.integers(7, 10, rank), rng.integers(0, 3, (2, rank))
    counts = (image + pads.sum(0) - (block - 1) * dilations - 1) // strides + 1
    columns = [2 * int(block.prod()), int(counts.prod())]
    settings = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    one, three = (folding(batch, columns, image, block, **settings) for batch in (1, 3))
    # At other ranks, onnxruntime often differs from ONNX's reference.
    result, module = generated(one, tmp_path, layout, proof=rank == 2)
    assert not result.batch_is_fixed
    x = [rng.normal(size=(3, *columns)).astype(np.float32)]
    wanted = ReferenceEvaluator(three).run(None, {"x": x[0]})
    assert_close(outputs(layout, module["load"](), x), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_image_may_take_its_size_from_an_input(layout, rng, tmp_path):
    graph = Graph()
    x = graph.input("x", ["n", 2, "h", "w"])
    patches = graph.Conv(x, rng.normal(size=(18, 2, 3, 3)), pads=[1] * 4)
    columns = graph.Reshape(patches, [0, 18, -1])
    model = graph.model(graph.Col2Im(columns, graph.Shape(x, start=2), [3, 3], pads=[1] * 4))
    _, module = generated(model, tmp_path, layout)
    arrays = [rng.normal(size=(2, 2, 5, 7)).astype(np.float32)]
    assert_close(outputs(layout, module["load"](), arrays), truth(model, arrays))


@pytest.mark.parametrize(("columns", "block"), [([4, 5], [2, 2]), ([5, 4], [2, 2]), ([4, 4], [0, 2])])
def test_columns_that_do_not_fit_the_image_are_refused(columns, block, tmp_path):
    with pytest.raises(converter.ConversionError, match="Col2Im"):
        generated(folding(1, columns, [3, 3], block), tmp_path, "pytorch", proof=False)
