"""Tokens per second of SmolLM2-135M with a key-value cache, beside ONNX Runtime.

python benchmarks/generation.py
"""

import time

import numpy as np
import onnxruntime
import torch
import zoo

import nncomp
from nncomp.huggingface import export_with_cache


def tokens_per_second(step, cache):
    time.sleep(0.2)  # the other engine's threads stop spinning
    times = []
    for _ in range(12):
        start = time.perf_counter()
        _, *cache = step(np.array([[7]]), *cache)
        times.append(time.perf_counter() - start)
    return 1 / np.median(times)


def main():
    model = zoo.pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct").eval()
    arguments, path = export_with_cache(model), zoo.ROOT / "smollm2-cache.onnx"
    if not path.exists():
        zoo.ROOT.mkdir(parents=True, exist_ok=True)
        wrapper, examples, shapes = arguments.values()
        torch.onnx.export(wrapper.eval(), examples, path, dynamic_shapes=shapes, verbose=False)
    session, module = onnxruntime.InferenceSession(path), nncomp.compile(**arguments).load()
    names = [entry.name for entry in session.get_inputs()]
    engines = module, lambda *inputs: session.run(None, dict(zip(names, inputs)))
    for context in (64, 2048):
        cache = [
            zoo.normal(*(context if n == "past" else n for n in x.shape)) for x in module.inputs[1:]
        ]
        ours, theirs = np.transpose(
            [[tokens_per_second(x, cache) for x in engines] for _ in range(5)]
        )
        print(
            f"context {context}: nncomp {np.median(ours):.1f}, "
            f"ONNX Runtime {np.median(theirs):.1f} tokens/s; ratio {np.median(ours / theirs):.2f}"
        )


if __name__ == "__main__":
    main()
