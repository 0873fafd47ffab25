"""Time attention alone on 2,048 keys, beside each of PyTorch's fused kernels.

    python benchmarks/gpu_attention.py

All tensors are float16, and times are the card's own.
"""

import concurrent.futures
import functools
import multiprocessing
import pickle
import sys

import gpu_timing
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import nncomp
from nncomp.ir import Graph, ops

BATCH, KEYS, WIDTH, NEEDED = 4, 2048, 2048, 1.0
CASES = [(head, causal) for head in (64, 128, 256) for causal in (False, True)]
KERNELS = {"FlashAttention 2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def compiled(case):
    head, causal = case
    q, k, v = (ops.Input(x, "float16", (BATCH, WIDTH // head, KEYS, head)) for x in "qkv")
    earlier = ops.Iota(KEYS) <= ops.along(ops.Iota(KEYS), 0, 2)
    y = ops.Attention(q, k, v, q.like(0), earlier if causal else ops.constant(True), head**-0.5)
    return pickle.dumps(nncomp.compile(Graph([q, k, v], {"y": y}), "cuda", precision="float16"))


def by_pytorch(kernel, tensors, causal):
    with sdpa_kernel(kernel):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)


def race(head, causal, module):
    tensors = torch.randn(3, BATCH, WIDTH // head, KEYS, head, device="cuda").half()
    inputs = dict(zip("qkv", map(nncomp.runtime.from_dlpack, tensors)))
    outputs = module.run(inputs)
    engines = {x: functools.partial(by_pytorch, KERNELS[x], tensors, causal) for x in KERNELS}
    engines["nncomp"] = lambda: module.dispatch(inputs, outputs, stream=torch.cuda.current_stream())
    expected = by_pytorch(SDPBackend.MATH, tensors[:, :1].float(), causal)
    error = gpu_timing.relative_error(torch.from_dlpack(outputs["y"])[:1], expected)
    times = gpu_timing.in_turns(engines, gpu_timing.on_card, turns=5, best_of=2)
    ratio = gpu_timing.report(f"heads of {head}{', causal' if causal else ''}", times, error)
    return ratio >= NEEDED and error < 1e-2


def main():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(len(CASES), context) as pool:
        artifacts = list(map(pickle.loads, pool.map(compiled, CASES)))
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    passed = [race(*case, artifact.load()) for case, artifact in zip(CASES, artifacts)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
