"""Measure `quantize="int8"` with `calibration=` against ONNX Runtime's static quantiser.

    python benchmarks/calibrated.py [NAME ...] [--threads N]

Both quantisers see the same crops of scikit-image's photographs. "error" is the mean relative L2
distance from float32, on crops of other photographs; the peer's is that of its exact kernels, which
do not saturate on AVX2. Both peers run the quantiser's QDQ file, with weights by channel, and the
engines take turns. The exit status is 1 if a figure misses its aim.

The name `distilgpt2` measures int4 with and without error compensation instead: the KL divergence
from float32, on other sentences of Python's manual than those that it was calibrated on.
"""

import argparse
import os
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import quantized
import race
import skimage
import zoo

SEEN = "astronaut", "coffee", "immunohistochemistry", "stereo_motorcycle"
UNSEEN = "chelsea", "rocket", "hubble_deep_field", "retina"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
OVER_PEER = 1.3


def crops(photographs: tuple[str, ...], count: int, feeds: zoo.Feeds) -> list[zoo.Feeds]:
    """Random squares, in the shape of `feeds` and normalised as for ImageNet."""
    ((name, (batch, _, *sizes)),) = ((name, x.shape) for name, x in feeds.items())
    images = [getattr(skimage.data, x)() for x in photographs]
    images = [x[0] if isinstance(x, tuple) else x for x in images]
    random, squares = np.random.default_rng(0), []
    for number in range(max(count, batch)):
        image = images[number % len(images)]
        side = int(min(image.shape[:2]) * random.uniform(0.4, 1))
        top, left = (random.integers(size - side + 1) for size in image.shape[:2])
        square = image[top : top + side, left : left + side]
        squares.append(
            (skimage.transform.resize(square, sizes, anti_aliasing=False) - MEAN) / DEVIATION
        )
    pixels = np.stack(squares).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return [{name: x} for x in np.split(pixels, len(pixels) // batch)]


def peer_file(model: Path, samples: list[zoo.Feeds]) -> Path:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    if not (path := model.with_name("static-int8.onnx")).exists():
        quantization.quantize_static(model, path, Samples(), per_channel=True)
    return path


def peer_results(model: Path, peer: Path, samples: list[zoo.Feeds]) -> list[np.ndarray]:
    """The outputs of the float model, and those of the peer's file."""
    if not (path := peer.with_suffix(".npy")).exists():
        np.save(path, [quantized.outputs_of(x, samples) for x in (model, peer)])
    return list(np.load(path))


def measure(name: str, args: argparse.Namespace) -> bool:
    model = zoo.build(name) / "model.onnx"
    feeds = dict(np.load(model.with_name("inputs.npz")))
    seen, unseen = crops(SEEN, 32, feeds), crops(UNSEEN, 16, feeds)
    peer = peer_file(model, seen)
    expected, theirs = peer_results(model, peer, unseen)
    shapes = {key: x.shape for key, x in feeds.items()}
    ours, size = quantized.compiled(model, args, shapes=shapes, quantize="int8", calibration=seen)
    own_error = quantized.error(list(map(ours, unseen)), list(expected))
    peer_error = quantized.error(list(theirs), list(expected))

    feeds = unseen[0]
    runs = {"nncomp": lambda: ours(feeds)}
    runs |= {x.__name__: x(peer, feeds, args) for x in (race.onnxruntime, race.openvino)}
    times: dict[str, list[float]] = {engine: [] for engine in runs}
    for _ in range(args.turns):
        for engine, run in runs.items():
            time.sleep(0.15)  # the previous engine's threads stop spinning
            calls = timeit.repeat(run, number=1, repeat=args.calls)
            times[engine].append(statistics.median(calls))
    faster_peer = min(times["onnxruntime"], times["openvino"], key=statistics.median)
    over_peer = float(np.median(np.divide(faster_peer, times["nncomp"])))
    figures = {
        f"{over_peer:.2f}x the faster peer": over_peer >= OVER_PEER,
        f"error {own_error:.4f} (peer {peer_error:.4f})": own_error < peer_error,
    }
    medians = (f"{x} {statistics.median(times[x]) * 1e3:.2f} ms" for x in times)
    print(f"{name}: {size / 1e6:.1f} MB,", ", ".join(medians))
    print("   ", ", ".join(x if met else f"{x} MISSED" for x, met in figures.items()), flush=True)
    return all(figures.values())


def measure_compensation(name: str, args: argparse.Namespace) -> bool:
    import tokenizers
    from scipy.special import log_softmax

    model = zoo.build(name) / "model.onnx"
    tokenizer = tokenizers.Tokenizer.from_pretrained(quantized.TOKENIZERS[name])
    ids = np.array(tokenizer.encode(" ".join(dict.fromkeys(quantized.SENTENCES))).ids)
    rows = ids[: 72 * 64].reshape(-1, 1, 64)
    samples = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in rows]
    seen, unseen = samples[:64], samples[64:]
    expected = log_softmax(quantized.outputs_of(model, unseen), -1)
    plain, fitted = (
        np.sum(np.exp(expected) * (expected - log_softmax(list(map(run, unseen)), -1)), -1).mean()
        for run, _ in (
            quantized.compiled(model, args, quantize="int4", calibration=x) for x in (None, seen)
        )
    )
    print(f"{name}: KL divergence {fitted:.3f} with calibration, {plain:.3f} without")
    return fitted < plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["resnet50", "mobilenet-v2"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--calls", type=int, default=25, help="in one turn")
    parser.set_defaults(dynamic=False, precision="float32")  # for the peers in race.py
    args = parser.parse_args()
    met = [(measure_compensation if x == "distilgpt2" else measure)(x, args) for x in args.names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
