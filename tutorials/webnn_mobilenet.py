"""Build MobileNetV2 with the WebNN API, run it on tensors, and save it as text and as an artifact.

python tutorials/webnn_mobilenet.py
"""

import tempfile
from pathlib import Path

import numpy as np

import nncomp
from nncomp import webnn

# Each stage's expansion, channels, blocks and first stride.
STAGES = (
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)


def mobilenet(builder, weights, layout):
    """`weights(shape)` gives each filter (OIHW) and bias in turn, with batch norm folded in."""
    axis = layout.index("c")

    def conv(x, channels, size=1, stride=1, groups=1, clamp=True):
        y = builder.conv2d(
            x,
            builder.constant(weights((channels, x.shape[axis] // groups, size, size))),
            bias=builder.constant(weights((channels,))),
            strides=[stride] * 2,
            pads=[size // 2] * 4,
            groups=groups,
            input_layout=layout,
        )
        return builder.clamp(y, 0, 6) if clamp else y

    sizes = {"n": 1, "c": 3, "h": 224, "w": 224}
    x = conv(builder.input("image", [sizes[name] for name in layout], "float32"), 32, 3, 2)
    for expansion, channels, blocks, first_stride in STAGES:
        for block in range(blocks):
            wide = x.shape[axis] * expansion  # an operand knows its shape at once
            y = conv(x, wide) if expansion > 1 else x
            y = conv(y, wide, 3, 1 if block else first_stride, groups=wide)
            y = conv(y, channels, clamp=False)
            x = builder.add(x, y) if block else y
    features = builder.reshape(builder.average_pool2d(conv(x, 1280), layout=layout), [1, 1280])
    matrix, bias = (builder.constant(weights(shape)) for shape in [(1000, 1280), (1000,)])
    return builder.gemm(features, matrix, bias, b_transpose=True, label="classifier")


def main():
    random = np.random.default_rng(0)

    def seeded(shape):
        return random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    context = webnn.ML().create_context()  # device_type="gpu" is the CUDA target
    builder = context.create_graph_builder()
    graph = builder.build({"logits": mobilenet(builder, seeded, "nhwc")})  # this compiles

    # Tensors stay on the device, so one dispatch's output can be the next one's input.
    pixels = random.standard_normal((1, 224, 224, 3), np.float32)
    image = context.create_tensor(pixels.shape, "float32", writable=True)
    logits = context.create_tensor([1, 1000], "float32", readable=True)
    context.write_tensor(image, pixels)
    context.dispatch(graph, {"image": image}, {"logits": logits})
    scores = context.read_tensor(logits)
    print(f"{graph.operation_count} operations; the top class is {scores.argmax()}")

    with tempfile.TemporaryDirectory() as folder:
        graph.save(text := Path(folder, "mobilenet.webnn"))  # and mobilenet.safetensors
        print(next(line for line in text.read_text().splitlines() if "gemm" in line).strip())
        nncomp.compile(text).save(artifact := Path(folder, "mobilenet.nnc"))
        np.testing.assert_array_equal(nncomp.load_module(artifact)(pixels), scores)
    print("The artifact made from the saved text gives the same numbers.")


if __name__ == "__main__":
    main()
