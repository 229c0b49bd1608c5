"""ArcFace's IResNet in Keras 3. It takes images of shape [N, 112, 112, 3].

weightport convert w600k_r50.onnx -c arcface-r50 --layout keras -o r50.h5

model = load(r50(), "r50.h5")
embeddings = model(images)
"""

import keras
from keras import layers


def conv(x, outputs, size, stride, name):
    # At stride 2, padding="same" pads only the bottom and right; the ONNX model pads every side.
    if size > 1:
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
    return layers.Conv2D(outputs, size, stride, use_bias=False, name=name)(x)


def norm(x, name):
    return layers.BatchNormalization(epsilon=1e-5, name=name)(x)


def prelu(x, name):
    return layers.PReLU(shared_axes=[1, 2], name=name)(x)


def block(x, outputs, stride, name):
    y = conv(norm(x, f"{name}_bn1"), outputs, 3, 1, f"{name}_conv1")
    y = prelu(norm(y, f"{name}_bn2"), f"{name}_prelu")
    y = norm(conv(y, outputs, 3, stride, f"{name}_conv2"), f"{name}_bn3")
    if stride > 1:
        x = norm(conv(x, outputs, 1, stride, f"{name}_downsample_0"), f"{name}_downsample_1")
    return layers.Add(name=f"{name}_add")([y, x])


def iresnet(depths=(3, 4, 14, 3), width=64, embedding=512):
    images = keras.Input((112, 112, 3), name="images")
    x = prelu(norm(conv(images, width, 3, 1, "conv1"), "bn1"), "prelu")
    for stage, depth in enumerate(depths):
        for index in range(depth):
            x = block(x, width * 2**stage, 1 if index else 2, f"layer{stage + 1}_{index}")
    x = layers.Flatten(name="flatten")(norm(x, "bn2"))
    x = norm(layers.Dense(embedding, name="fc")(x), "features")
    return keras.Model(images, x, name="iresnet")


def r50():
    return iresnet()


def r100():
    return iresnet(depths=(3, 13, 30, 3))


def narrow():
    """The model that fits arcface_r50_narrow.onnx."""
    return iresnet(width=4, embedding=32)


def load(model, path):
    """Fill the model from an .h5 file and return it. Keras infers unless called with training=True."""
    # Keras skips a layer whose name is not in the file, so keep the names above.
    model.load_weights(path, by_name=True)
    return model
