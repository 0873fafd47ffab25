"""Times a short-time Fourier transform against ONNX Runtime's and eager PyTorch's.

python benchmarks/fourier.py [THREADS]

One artifact serves every length of audio. The exit status is 1 unless it is the fastest on 30
seconds, and ten times that length takes at most 14 times as long. A long result gets fresh pages
from the system in each call, so that ratio is also taken with outputs that the caller keeps.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import nncomp

RATE = 16_000
FRAMES = (400, 160), (512, 128), (2048, 512)  # each length, with its hop
HEADER = '<ir_version: 9, opset_import: ["": 18]>'


def milliseconds(run: Callable[[], Any], seconds: float = 0.25) -> float:
    run()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    time.sleep(0.05)  # for its threads to stop spinning
    return 1e3 * statistics.median(times)


def engines(model: onnx.ModelProto, threads: int) -> tuple[Any, Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return nncomp.compile(model).load(threads=threads), session


def race_frames(length: int, hop: int, threads: int) -> bool:
    model = onnx.parser.parse_model(
        f"""{HEADER} stft (float[1, n, 1] x) => (y) <int64 hop = {{{hop}}}> {{
            y = STFT(x, hop, window) }}"""
    )
    window = torch.hann_window(length)
    model.graph.initializer.append(onnx.numpy_helper.from_array(window.numpy(), "window"))
    module, session = engines(model, threads)
    long = np.random.default_rng(0).standard_normal((1, 300 * RATE, 1), np.float32)
    short = long[:, : 30 * RATE]

    def eager() -> torch.Tensor:
        signal = torch.from_numpy(short[..., 0])
        return torch.stft(signal, length, hop, window=window, center=False, return_complex=True)

    expected = torch.view_as_real(eager().mT).numpy()
    error = np.linalg.norm(module(short).numpy() - expected) / np.linalg.norm(expected)
    ours, longer = (milliseconds(lambda x=x: module(x)) for x in (short, long))
    kept = [(x, module(x)) for x in (short, long)]
    reused = [milliseconds(lambda x=x, y=y: module.dispatch({"x": x}, {"y": y})) for x, y in kept]
    peers = milliseconds(lambda: session.run(None, {"x": short})), milliseconds(eager)
    print(
        f"frames of {length} by {hop}: nncomp {ours:.2f} ms, ONNX Runtime {peers[0]:.1f}, PyTorch "
        f"{peers[1]:.2f}; ten times the length takes {longer / ours:.1f} times, or "
        f"{reused[1] / reused[0]:.1f} into memory that is reused; error {error:.0e}"
    )
    return bool(ours <= min(peers) and longer <= 14 * ours and error < 1e-5)


def race_whole(threads: int) -> None:
    text = f"{HEADER} dft (float[1, n, 1] x) => (y) {{ y = DFT <axis = 1> (x) }}"
    module, session = engines(onnx.parser.parse_model(text), threads)
    for length in (8192, 48_000, 480_000):
        x = np.random.default_rng(0).standard_normal((1, length, 1), np.float32)
        ours = milliseconds(lambda x=x: module(x))
        theirs = milliseconds(lambda x=x: session.run(None, {"x": x}))
        print(f"one transform of {length}: nncomp {ours:.2f} ms, ONNX Runtime {theirs:.2f}")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2
    torch.set_num_threads(count)
    results = [race_frames(length, hop, count) for length, hop in FRAMES]
    race_whole(count)
    sys.exit(not all(results))
