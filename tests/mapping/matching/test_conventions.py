"""The ways in which people number, share and store their layers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import converter
from tests.zoo.small import IMAGES, TOKENS, VECTORS, Net, square

TIE = "more than one way"


def unet(ups):
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 3, 1), nn.BatchNorm2d(3), nn.Tanh())

    def compute(m, x):
        skips = [x := down(x) for down in (m.down1, m.down2, m.down3)]
        x = m.middle(x)
        for level in ups:
            x = getattr(m, f"up{level}")(torch.cat([getattr(m, f"grow{level}")(x), skips.pop()], 1))
        return x

    layers = {f"down{level}": block(3) for level in (1, 2, 3)} | {f"up{level}": block(6) for level in ups}
    grow = {f"grow{level}": nn.ConvTranspose2d(3, 3, 3, padding=1) for level in ups}
    return Net(compute, middle=nn.Conv2d(3, 3, 5, padding=2), **layers, **grow)


@pytest.mark.parametrize("ups", [(3, 2, 1), (1, 2, 3)])
def test_a_decoder_of_constant_width_may_count_either_way(port, ups):
    port.export(unet(ups), IMAGES, stripped=False).both(unet(ups))
    port.export(unet(ups), IMAGES).live(unet(ups))
    with pytest.raises(converter.MatchError, match=rf"(?s){TIE}.*grow1.*up1"):
        port.like(unet(ups))
    names = {f"ConvTranspose#{turn}": f"grow{level}" for turn, level in enumerate(ups)}
    names |= {f"Conv#{4 + turn}": f"up{level}.0" for turn, level in enumerate(ups)}
    port.like(unet(ups), config={"layers": names})


def test_a_decoder_that_mirrors_its_encoder_may_count_either_way(port):
    def net():
        def compute(m, x):
            for layer in (*m.encoder, *reversed(m.decoder)):
                x = layer(x).tanh()
            return x

        return Net(compute, **{name: nn.ModuleList([square(), square()]) for name in ("encoder", "decoder")})

    with pytest.raises(converter.MatchError, match=TIE):
        port.export(net(), VECTORS).like(net())


def test_a_branch_is_known_by_the_shape_of_its_last_layer(port):
    def net():
        a, b = (nn.Sequential(square(), nn.Tanh(), nn.Linear(6, width)) for width in (2, 3))
        return Net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=a, b=b)

    port.export(net(), VECTORS).both(net())


def test_equal_lists_may_run_item_by_item(port):
    def net():
        def compute(m, x):
            for first, second in zip(m.fc1, m.fc2):
                x = x + second(first(x).tanh())
            return x

        return Net(compute, **{name: nn.ModuleList([square(), square()]) for name in ("fc1", "fc2")})

    port.export(net(), VECTORS, stripped=False).both(net())
    with pytest.raises(converter.MatchError, match=TIE):
        port.export(net(), VECTORS).like(net())


def test_a_last_norm_comes_after_the_stack(port):
    def norm():
        def compute(m, x):
            x = x.to(torch.float32)
            return m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

        return Net(compute, weight=nn.Parameter(torch.ones(6)))

    def block():
        def compute(m, x):
            x = x + m.attn(m.input_norm(x))
            return x + m.mlp(m.post_attn_norm(x))

        mlp = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6))
        return Net(compute, attn=square(), mlp=mlp, input_norm=norm(), post_attn_norm=norm())

    def net():
        return Net(lambda m, x: m.norm(m.layers(x)), layers=nn.Sequential(block(), block()), norm=norm())

    port.export(net(), TOKENS).like(net())


def test_a_norm_that_is_called_twice(port):
    def net():
        return Net(lambda m, x: m.norm(m.fc(m.norm(x))), norm=nn.LayerNorm(6), fc=square())

    port.export(net(), TOKENS).both(net())


def test_a_tied_head_with_a_bias_of_its_own(port):
    def net():
        head = Net(lambda m, x: m.decoder(m.fc(x)), fc=square(), decoder=nn.Linear(6, 9))
        model = nn.Sequential(nn.Embedding(9, 6), head)
        head.decoder.weight, head.bias = model[0].weight, head.decoder.bias
        return model

    port.export(net(), torch.tensor([[1, 4, 8]])).live(net())
    with pytest.raises(converter.MatchError, match="under one name only"):
        port.like(net())
    target = net()
    save_file(dict(target.named_parameters()), port.folder / "once.safetensors")
    converter.convert(port.path, port.folder / "ported.safetensors", like=port.folder / "once.safetensors")
    target.load_state_dict(load_file(port.folder / "ported.safetensors"), strict=False)
    port.check(target)


def test_fused_attention_that_is_stored_as_in_by_out(port):
    def own_linear(inputs, outputs):
        weight, bias = nn.Parameter(torch.ones(inputs, outputs)), nn.Parameter(torch.ones(outputs))
        return Net(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=weight, bias=bias)

    def net(linear):
        def compute(m, x):
            query, key, value = m.attn(x).split(6, 1)
            return m.proj((query @ key.T).softmax(-1) @ value)

        return Net(compute, attn=linear(6, 18), proj=linear(6, 6))

    port.export(net(own_linear), VECTORS, stripped=False).both(net(own_linear))
    port.export(net(nn.Linear), VECTORS).live(net(own_linear))
    with pytest.raises(converter.MatchError, match="'proj', which are square"):
        port.like(net(own_linear))


def test_a_table_of_angles_needs_no_slot(port):
    source = Net(lambda m, x: m.fc(x) * m.angles.cos(), fc=square())
    source.register_buffer("angles", torch.empty(5, 6))
    port.export(source, TOKENS)
    port.both(Net(lambda m, x: m.fc(x) * source.angles.cos(), fc=square()))


def into_keras(port, model, **options):
    x = port.x.movedim(1, -1).numpy()
    model(x)
    template, ported = port.folder / "like.weights.h5", port.folder / "out.weights.h5"
    model.save_weights(template)
    converter.convert(port.path, ported, like=template, force=True, **options)
    model.load_weights(ported)
    actual = torch.tensor(model(x).tolist()).movedim(-1, 1)
    torch.testing.assert_close(actual, port.expected, atol=2e-5, rtol=1e-4)


def two_layers():
    return nn.Sequential(square(), nn.Tanh(), square())


@pytest.mark.parametrize("names", [("fc2", "fc1"), ("zed", "abe"), (None, "fc")])
def test_a_keras_sequential_goes_by_its_order_whatever_the_names(port, names):
    import keras

    dense = keras.layers.Dense
    model = keras.Sequential([dense(6, "tanh", name=names[0]), dense(6, name=names[1])])
    into_keras(port.export(two_layers(), VECTORS), model)
    into_keras(port, model, config={"layers": {"Gemm#1": names[1]}})


def test_the_order_in_which_a_keras_subclass_defines_its_layers_is_no_evidence(port):
    import keras

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.second, self.start = keras.layers.Dense(6), keras.layers.Dense(6, "tanh")

        def call(self, x):
            return self.second(self.start(x))

    with pytest.raises(converter.MatchError, match=TIE):
        into_keras(port.export(two_layers(), VECTORS), Model())
    into_keras(port, Model(), config={"layers": {"Gemm#0": "dense#1"}})


def test_a_keras_separable_conv_is_two_convs(port):
    import keras

    port.export(nn.Sequential(nn.Conv2d(3, 6, 3, groups=3, bias=False), nn.Conv2d(6, 4, 1)), IMAGES)
    into_keras(port, keras.Sequential([keras.layers.SeparableConv2D(4, 3, depth_multiplier=2)]))


def test_a_template_does_not_show_how_a_square_matrix_of_its_own_is_stored(port):
    def own():
        weight, bias = nn.Parameter(torch.ones(6, 6)), nn.Parameter(torch.ones(6))
        return nn.Sequential(Net(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=weight, bias=bias))

    with pytest.raises(converter.MatchError, match="variant: transposed"):
        port.export(own(), VECTORS, stripped=False).like(own())
    port.like(own(), config={"layers": {"0.weight": {"name": "0", "variant": "transposed"}}})
    port.like(nn.Sequential(square()), config={"layers": {"0.weight": "0"}})
