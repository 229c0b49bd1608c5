import pytest

from converter.errors import ConfigError, ConversionError
from tests.layers.graphs import Graph, assert_close
from tests.mapping.layouts.frameworks import LAYOUTS, layers_of, rngs, run_on_map

# Equal channel counts and kernel lengths would hide nothing here: the values are compared too.
KERNELS = [(3,), (2, 3), (2, 3, 4)]


def model(op, kernel, group=1, outputs=6):
    graph = Graph(2, 4, *(5, 6, 7)[: len(kernel)])
    channels = (outputs, 4 // group) if op == "Conv" else (4, outputs // group)
    weight, bias = graph.weight("m.weight", *channels, *kernel), graph.weight("m.bias", outputs)
    graph.node(op, "x", weight, bias, group=group, strides=[2] * len(kernel))
    return graph


def framework_layer(layout, op, kernel, group=1, outputs=6, **more):
    nn, rank, strides = layers_of(layout), len(kernel), (2,) * len(kernel)
    if group > 1:
        more["feature_group_count" if "flax" in layout else "groups"] = group
    if layout == "keras":
        return getattr(nn, op.replace("Conv", f"Conv{rank}D"))(outputs, kernel, strides, **more)
    if layout == "flax":
        return getattr(nn, op)(4, outputs, kernel, strides, padding="VALID", rngs=rngs(), **more)
    if layout == "flax-linen":
        return getattr(nn, op)(outputs, kernel, strides, padding="VALID", **more)
    return getattr(nn, f"{op}{rank}d")(4, outputs, kernel if rank > 1 else kernel[0], 2, **more)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_plain(op, kernel, layout, tmp_path):
    graph = model(op, kernel)
    assert_close(run_on_map(layout, framework_layer(layout, op, kernel), graph, tmp_path), graph.run())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kernel", "group"), [(KERNELS[0], 2), (KERNELS[1], 4), (KERNELS[2], 2)])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_grouped_is_right_or_refused(op, kernel, group, layout, tmp_path):
    graph = model(op, kernel, group, outputs=8)
    if (op == "ConvTranspose" and layout != "pytorch") or (layout == "mlx" and len(kernel) == 3):
        with pytest.raises(ConversionError, match=f"'m'.*no grouped {len(kernel)}-D {op}"):
            graph.plan(layout)
    else:
        layer = framework_layer(layout, op, kernel, group, outputs=8)
        assert_close(run_on_map(layout, layer, graph, tmp_path), graph.run())


@pytest.mark.parametrize("kernel", KERNELS[:2])
def test_keras_depthwise(kernel, tmp_path):
    graph = model("Conv", kernel, group=4, outputs=12)
    layer = getattr(layers_of("keras"), f"DepthwiseConv{len(kernel)}D")(kernel, 2, depth_multiplier=3)
    assert_close(run_on_map("keras", layer, graph, tmp_path, variant="depthwise"), graph.run())


@pytest.mark.parametrize("layout", ["flax", "flax-linen"])
def test_flax_transpose_kernel(layout, tmp_path):
    graph = model("ConvTranspose", (2, 3))
    layer = framework_layer(layout, "ConvTranspose", (2, 3), transpose_kernel=True)
    assert_close(run_on_map(layout, layer, graph, tmp_path, variant="transpose_kernel"), graph.run())


@pytest.mark.parametrize(
    ("variant", "cause"), [("depthwise", "not depthwise"), ("other", "no variant 'other'")]
)
def test_a_variant_that_does_not_fit_is_refused(variant, cause):
    with pytest.raises(ConfigError, match=cause):
        model("Conv", (3,)).plan("keras", config={"layers": {"m": {"variant": variant}}})


def test_a_grouped_transpose_as_a_conv_over_the_dilated_input(tmp_path):
    graph = model("ConvTranspose", (2, 3), group=2)
    layer = layers_of("flax-linen").Conv(6, (2, 3), input_dilation=2, padding=(1, 2), feature_group_count=2)
    assert_close(run_on_map("flax-linen", layer, graph, tmp_path, variant="dilated_input"), graph.run())
