"""Measure `quantize="int8"` against float32, and against ONNX Runtime's dynamic quantisation.

    python benchmarks/quantized.py [NAME ...] [--quantize int4] [--threads N]

Both peers run the file that ONNX Runtime's quantiser writes, and the engines take turns. "error"
is the mean relative L2 distance from float32 on real inputs: English from Python's manual, or
scikit-image's photographs. The peer's is that of its exact kernels, which do not saturate on AVX2.
"cosine" is between MiniLM's sentence embeddings. The exit status is 1 if a figure misses its aim.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import race
import zoo

import nncomp

TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
}
PHOTOGRAPHS = "astronaut", "chelsea", "coffee", "rocket"
PROSE = " ".join(" ".join(topics.values()).split())
SENTENCES = [x for x in re.split(r"(?<=[a-z]\.) ", PROSE) if re.fullmatch(r"[\w ,.]{30,300}", x)]
LARGEST_SIZE, OVER_FLOAT, OVER_PEER, LEAST_COSINE = 0.3, 2, 1.6, 0.997


def real_inputs(name: str, feeds: zoo.Feeds) -> list[zoo.Feeds]:
    """In the shapes of `feeds`, except that MiniLM takes each sentence at its own length."""
    if name == "vit-base":
        import skimage

        images = (getattr(skimage.data, x)() for x in PHOTOGRAPHS)
        pixels = (skimage.transform.resize(x, (224, 224)).transpose(2, 0, 1) for x in images)
        return [{"pixel_values": np.float32(2 * x[None] - 1)} for x in pixels]
    if name not in TOKENIZERS:
        return [feeds]
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained(TOKENIZERS[name])
    tokenizer.no_padding()
    texts = SENTENCES[::3][:200]
    if name != "minilm":
        tokenizer.enable_truncation(feeds["input_ids"].shape[1])
        texts = [" ".join(SENTENCES[start : start + 30]) for start in range(0, 400, 50)]
    samples = []
    for ids in (np.array([tokenizer.encode(text).ids]) for text in texts):
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        samples.append({key: given[key] for key in feeds})
    return samples


def peer_file(name: str) -> Path:
    """Its convolutions stay in float, since ConvInteger would slow the peers down."""
    from onnxruntime.quantization import quantize_dynamic

    if not (path := zoo.build(name) / "dynamic-int8.onnx").exists():
        source = path.with_name("model.onnx")
        quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather"])
    return path


def outputs_of(model: Path, samples: list[zoo.Feeds]) -> list[np.ndarray]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(model, options)
    return [session.run(None, sample)[0] for sample in samples]


def error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(actual, expected, strict=True)
    return statistics.fmean(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


def cosine(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    x, y = (np.stack([tokens[0].mean(0) for tokens in each]) for each in (actual, expected))
    return float(np.mean((x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)))


def compiled(model: Path, args: argparse.Namespace, **options):
    """A function from feeds to the first output, and the size of its artifact."""
    with tempfile.TemporaryDirectory() as folder:
        nncomp.compile(model, **options).save(path := Path(folder) / "model.nnc")
        module, size = nncomp.load_module(path, threads=args.threads), path.stat().st_size
    return lambda feeds: np.asarray(module.run(feeds)[module.outputs[0].name]), size


def measure(name: str, args: argparse.Namespace) -> bool:
    model, peer = zoo.build(name) / "model.onnx", peer_file(name)
    feeds = dict(np.load(model.with_name("inputs.npz")))
    samples, shapes = real_inputs(name, feeds), {key: x.shape for key, x in feeds.items()}
    wide, wide_size = compiled(model, args, shapes=shapes)
    narrow, size = compiled(model, args, shapes=shapes, quantize=args.quantize)
    any_length = compiled(model, args, quantize=args.quantize)[0] if name == "minilm" else narrow
    ours, theirs = list(map(any_length, samples)), outputs_of(peer, samples)
    expected = outputs_of(model, samples)

    runs = {"float32": lambda: wide(feeds), args.quantize: lambda: narrow(feeds)}
    runs |= {x.__name__: x(peer, feeds, args) for x in (race.onnxruntime, race.openvino)}
    times: dict[str, list[float]] = {engine: [] for engine in runs}
    for turn in range(args.turns):
        for engine, run in runs.items():
            time.sleep(0.15)  # the previous engine's threads stop spinning
            times[engine].append(race.time_turn(run, feeds, turn, args.seconds))
    faster_peer = min(times["onnxruntime"], times["openvino"], key=statistics.median)
    over_float, over_peer = (
        float(np.median(np.divide(x, times[args.quantize])))
        for x in (times["float32"], faster_peer)
    )

    own_error, peer_error = error(ours, expected), error(theirs, expected)
    figures = {
        f"size {size / wide_size:.3f}": size <= LARGEST_SIZE * wide_size,
        f"{over_float:.2f}x float32": over_float >= OVER_FLOAT,
        f"{over_peer:.2f}x the faster peer": over_peer >= OVER_PEER,
        f"error {own_error:.4f} (peer {peer_error:.4f})": own_error < peer_error,
    }
    if name == "minilm":
        kept = cosine(ours, expected)
        figures[f"cosine {kept:.4f} (peer {cosine(theirs, expected):.4f})"] = kept >= LEAST_COSINE
    print(f"{name}:", ", ".join(f"{x} {statistics.median(times[x]) * 1e3:.2f} ms" for x in times))
    print("   ", ", ".join(x if met else f"{x} MISSED" for x, met in figures.items()), flush=True)
    return all(figures.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["minilm", "bert-base", "vit-base"])
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int8")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.4, help="length of one turn")
    parser.set_defaults(dynamic=False, precision="float32")  # for the peers in race.py
    args = parser.parse_args()
    return int(sum(not measure(name, args) for name in args.names) > 0)


if __name__ == "__main__":
    sys.exit(main())
