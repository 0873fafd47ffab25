"""Time a causal model of Llama 3.2 1B's sizes on a GPU, beside PyTorch, with seeded weights.

    python benchmarks/gpu_generation.py

It reads a prompt of 2,048 tokens, and then decodes one token in each call. nncomp's cache grows in
a session. PyTorch's steps all have one position, so it gets its fastest attention, with no mask.
PyTorch runs float16 throughout; the int4 error is against its run on the same, rounded weights.
"""

import concurrent.futures
import functools
import multiprocessing
import sys
import tempfile
from pathlib import Path

import gpu_timing
import torch
from torch.nn import functional

import nncomp
from nncomp.ir import Graph, ops, symbol

LAYERS, WIDTH, INNER, VOCABULARY = 16, 2048, 8192, 128_256
HEADS, KEY_HEADS, HEAD = 32, 8, 64
PROMPT, LONGEST, BLOCK = 2048, 4096, 32
NEEDED = {"float16": 2.0, "int4": 3.0}  # in decoding
DEVICE = "cuda"


def seeded_weights():
    torch.manual_seed(0)
    sides = {"qkv": ((HEADS + 2 * KEY_HEADS) * HEAD, WIDTH), "out": (WIDTH, HEADS * HEAD)}
    sides |= {"gate_up": (2 * INNER, WIDTH), "down": (WIDTH, INNER)}
    sides = {f"{name}{layer}": x for layer in range(LAYERS) for name, x in sides.items()}
    sides["head"] = VOCABULARY, WIDTH
    weights = {name: torch.randn(x, device=DEVICE) / x[1] ** 0.5 for name, x in sides.items()}
    weights["gains"] = 1 + 0.1 * torch.randn(2 * LAYERS + 1, WIDTH, device=DEVICE)
    rates = 5e5 ** -(torch.arange(HEAD, device=DEVICE) % (HEAD // 2) / (HEAD // 2))
    angles = torch.arange(LONGEST, device=DEVICE)[:, None] * rates
    weights = {name: x.half() for name, x in weights.items()}
    return weights | {
        "cos": angles.cos().half(),
        "sin": angles.sin().half(),
        "table": weights["head"],
    }


def quantized(matrix):
    """Integers from 0 to 15 that stand for 8 less, and a scale for each block of a row."""
    blocks = matrix.float().view(len(matrix), -1, BLOCK)
    scales = (blocks.abs().amax(-1, keepdim=True) / 7).half()
    return ((blocks / scales).round() + 8).to(torch.uint8), scales


def rounded(weights):
    def dequantized(matrix):
        integers, scales = quantized(matrix)
        return ((integers.half() - 8) * scales).view_as(matrix)

    kept = "gains", "cos", "sin", "table"
    return {name: x if name in kept else dequantized(x) for name, x in weights.items()}


def by_pytorch(weights, caches, past, tokens):
    """The logits of the last token."""
    x, end = weights["table"][tokens], past + tokens.shape[1]

    def norm(x, number):
        return functional.rms_norm(x, (WIDTH,), weights["gains"][number], 1e-5)

    def rotated(x):
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
        return x * weights["cos"][past:end] + turned * weights["sin"][past:end]

    for layer, (keys, values) in enumerate(caches):
        heads = (norm(x, 2 * layer) @ weights[f"qkv{layer}"].T).unflatten(2, (-1, HEAD))
        q, k, v = heads.transpose(1, 2).split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        keys[:, :, past:end], values[:, :, past:end] = rotated(k), v
        seen = functional.scaled_dot_product_attention(
            rotated(q), keys[:, :, :end], values[:, :, :end], is_causal=not past, enable_gqa=True
        )
        x = x + seen.transpose(1, 2).flatten(2) @ weights[f"out{layer}"].T
        gate, up = (norm(x, 2 * layer + 1) @ weights[f"gate_up{layer}"].T).chunk(2, -1)
        x = x + (functional.silu(gate) * up) @ weights[f"down{layer}"].T
    return norm(x[:, -1], 2 * LAYERS) @ weights["head"].T


def graph(weights, kind, length):
    """The same model from nncomp's ops, for `length` tokens."""

    def constant(x):
        return ops.Constant(x.cpu().numpy())

    def linear(x, matrix):
        if kind == "float16":
            return x @ constant(matrix.T)
        integers, scales = (constant(x.flatten(1).T) for x in quantized(matrix))
        return x @ ops.Dequantize(integers, scales, ops.constant(8, "uint8"), 0, BLOCK, 4)

    def norm(x, number):
        return ops.Normalize(x, 1, 1e-5, centered=False) * constant(weights["gains"][number])

    def rotated(x):
        first, second = (ops.Slice(x, 2, start, HEAD // 2) for start in (0, HEAD // 2))
        return x * cos + ops.Concat((-second, first), 2) * sin

    def by_group(x):
        return ops.Reshape(x, (KEY_HEADS, x.shape[0] // KEY_HEADS, *x.shape[1:]))

    past, tokens = symbol("past", 0, LONGEST - length), ops.Input("tokens", "int64", (1, length))
    cos, sin = (ops.Slice(constant(weights[name]), 0, past, length) for name in ("cos", "sin"))
    position = ops.along(ops.Iota(length), 0, 2) + ops.sizes([past])
    visible = ops.Iota(past + length) <= position if length > 1 else ops.constant(True)
    x = ops.Gather(constant(weights["table"]), ops.Reshape(tokens, (length,)), 0)
    inputs, outputs = [tokens], {}
    for layer in range(LAYERS):
        heads = linear(norm(x, 2 * layer), weights[f"qkv{layer}"])
        heads = ops.Transpose(ops.Reshape(heads, (length, HEADS + 2 * KEY_HEADS, HEAD)), (1, 0, 2))
        k, v = (ops.Slice(heads, 0, at, KEY_HEADS) for at in (HEADS, HEADS + KEY_HEADS))
        for name, new in ((f"keys{layer}", rotated(k)), (f"values{layer}", v)):
            inputs.append(ops.Input(f"past_{name}", "float16", (KEY_HEADS, past, HEAD)))
            outputs[f"next_{name}"] = ops.Concat((inputs[-1], new), 1)
        operands = rotated(ops.Slice(heads, 0, 0, HEADS)), *list(outputs.values())[-2:]
        seen = ops.Attention(*map(by_group, operands), x.like(0), visible, HEAD**-0.5)
        seen = ops.Reshape(ops.Transpose(seen, (2, 0, 1, 3)), (length, HEADS * HEAD))
        x += linear(seen, weights[f"out{layer}"])
        normed = norm(x, 2 * layer + 1)
        gate, up = (linear(normed, half) for half in weights[f"gate_up{layer}"].chunk(2))
        x += linear(gate * ops.Sigmoid(gate) * up, weights[f"down{layer}"])
    logits = linear(norm(ops.Slice(x, 0, length - 1, 1), 2 * LAYERS), weights["head"])
    return Graph(inputs, {"logits": logits} | outputs)


def compile_to(folder, kind, target="cuda"):
    weights = seeded_weights()
    functions = {"prompt": graph(weights, kind, PROMPT), "decode": graph(weights, kind, 1)}
    artifact = nncomp.compile(functions, target, precision="float16", state={"past_*": "next_*"})
    artifact.save(path := Path(folder, f"{kind}.nnc"))
    return path


def new_caches():
    shape = 1, KEY_HEADS, PROMPT + 1, HEAD
    caches = [torch.zeros(shape, dtype=torch.half, device=DEVICE) for _ in range(2 * LAYERS)]
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    return list(zip(caches[::2], caches[1::2]))


def race(kind, module, weights, tokens, others):
    reference = functools.partial(by_pytorch, rounded(weights) if kind == "int4" else weights)
    session, caches, empty = module.session(), new_caches(), dict(module.session().state)
    inputs = {name: {"tokens": nncomp.runtime.from_dlpack(x)} for name, x in tokens.items()}
    outputs = {name: session[name].run(inputs[name]) for name in tokens}
    errors = {
        name: gpu_timing.relative_error(
            torch.from_dlpack(outputs[name]["logits"]), reference(caches, past, tokens[name])
        )
        for name, past in zip(tokens, (0, PROMPT))
    }

    def call(name):
        session[name].dispatch(inputs[name], outputs[name])

    def from_an_empty_cache(call):
        session.state = empty
        return gpu_timing.until_done(call)

    times = gpu_timing.in_turns(others["decode"] | {"nncomp": lambda: call("decode")})
    ratio = gpu_timing.report(f"{kind}, decoding", times, errors["decode"])
    engines = others["prompt"] | {"nncomp": lambda: call("prompt")}
    times = gpu_timing.in_turns(engines, from_an_empty_cache, turns=3, best_of=3)
    gpu_timing.report(f"{kind}, prompt", times, errors["prompt"])
    return ratio >= NEEDED[kind] and max(errors.values()) < 2e-2


def main():
    torch.set_grad_enabled(False)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(len(NEEDED), context) as pool,
    ):
        paths = {kind: pool.submit(compile_to, folder, kind) for kind in NEEDED}
        weights, caches = seeded_weights(), new_caches()
        for x in weights.values():
            torch._dynamo.mark_static_address(x)
        prompt, token = (torch.randint(VOCABULARY, (1, n), device=DEVICE) for n in (PROMPT, 1))
        tokens = {"prompt": prompt, "decode": token}
        others = {
            name: gpu_timing.torch_engines(by_pytorch, (weights, caches, past, tokens[name]))
            for name, past in zip(tokens, (0, PROMPT))
        }
        modules = {kind: nncomp.runtime.load_module(x.result()) for kind, x in paths.items()}
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
        passed = [race(kind, module, weights, tokens, others) for kind, module in modules.items()]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
