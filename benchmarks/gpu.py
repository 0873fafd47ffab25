"""Check and time nncomp on a GPU, beside PyTorch, with no network.

    python benchmarks/gpu.py [--only check|time] [NAME ...]

The architectures come from their configs, with seeded weights. "check" compares float32 and float16
results with PyTorch's float32. "time" runs float16 with device tensors in and out; every engine's
call ends when the card is done. nncomp's inputs and outputs stay float32, as its models' do.
Each case compiles in a process of its own. Timing starts when all have compiled, a case at a time.
"""

import argparse
import concurrent.futures
import contextlib
import copy
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
import zoo

import nncomp

LIMITS = {"float32": 1e-4, "float16": 1e-2}
NEEDED = {1: 1.2, 32: 0.6}  # the geometric mean to reach at each batch size
IMAGE = zoo.IMAGE["pixel_values"]


def classifier(name, **options):
    return zoo.untrained(f"{name}ForImageClassification", f"{name}Config", IMAGE, **options)


def resnet():
    """With branches as strong as their shortcuts, a random ResNet is chaotic: rounding its weights
    to float16, and nothing else, moves its result by 1.4e-2. So branches end in a small gain."""
    model = classifier("ResNet", num_labels=1000)
    for name, gain in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            gain.data *= 0.25
    with torch.no_grad():
        model.train()(torch.from_numpy(zoo.normal(4, *IMAGE.shape[1:])))  # fits batch norm again
    return model


def vit():
    """While a graph is captured or compiled, transformers would build a mask that hides nothing,
    and so keep PyTorch from its fastest attention. Under a new name, attention gets no mask."""
    functions = transformers.AttentionInterface()
    functions.register("unmasked", functions["sdpa"])
    return classifier("ViT", num_labels=1000, attn_implementation="unmasked")


MODELS = {
    "resnet50": resnet,
    "mobilenet-v2": lambda: classifier("MobileNetV2", num_labels=1000, tf_padding=False),
    "bert-base": lambda: zoo.seeded("BertModel", "BertConfig"),
    "vit-base": vit,
}


def seeded(name):
    """Fresh biases are 0 and fresh gains 1, which nncomp would drop. Trained ones are neither."""
    model = MODELS[name]().eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def feeds_for(name, batch):
    images = {"pixel_values": zoo.normal(batch, *IMAGE.shape[1:])}
    return zoo.tokens(batch, 128) if name == "bert-base" else images


def compiled(model, feeds, precision):
    """A call on device tensors, and the tensor that it writes."""
    with tempfile.TemporaryDirectory() as folder:
        zoo.export(Path(folder), model, feeds)
        module = nncomp.compile(Path(folder, "model.onnx"), "cuda", precision=precision).load()
    inputs = {name: nncomp.array(data, "cuda") for name, data in feeds.items()}
    outputs = module.run(inputs)
    return lambda: module.dispatch(inputs, outputs), torch.from_dlpack(outputs["output"])


def on_card(model, feeds, dtype):
    tensors = (torch.from_numpy(data).cuda() for data in feeds.values())
    arguments = [x.to(dtype) if x.is_floating_point() else x for x in tensors]
    return zoo.first_output(copy.deepcopy(model), list(feeds)).to("cuda", dtype), arguments


def prepared(name, batch, precision):
    """The model, its inputs, nncomp's call, and nncomp's error against PyTorch's float32."""
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    model, feeds = seeded(name), feeds_for(name, batch)
    call, result = compiled(model, feeds, precision)
    reference, arguments = on_card(model, feeds, torch.float32)
    expected = reference(*arguments)
    return model, feeds, call, ((result - expected).norm() / expected.norm()).item()


def check(name, precision):
    error = prepared(name, 1, precision)[-1]
    print(f"{name} {precision}: error {error:.1e}, limit {LIMITS[precision]:.0e}", flush=True)
    return error <= LIMITS[precision]


def torch_engines(model, feeds, card):
    model, arguments = on_card(model, feeds, torch.float16)
    model = model.to(memory_format=torch.channels_last)
    yield "eager", lambda: model(*arguments)
    torch.backends.cudnn.benchmark = True
    with card:  # cuDNN times its candidates now
        with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up on a side stream
            model(*arguments)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(*arguments)
    yield "CUDA graph", graph.replay
    fast = torch.compile(model, mode="reduce-overhead", dynamic=False)
    for _ in range(3):  # it compiles, records, and replays
        fast(*arguments)
    yield "torch.compile", lambda: fast(*arguments)


def seconds(call):
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def race(name, batch, ready, card):
    """nncomp's speed over that of the fastest other engine, and whether it was right."""
    with contextlib.ExitStack() as waits:
        waits.callback(ready.wait)  # for the last timing, which a process that exits would disturb
        try:
            model, feeds, call, error = prepared(name, batch, "float16")
            engines = dict(torch_engines(model, feeds, card), nncomp=call)
            torch.cuda.synchronize()
        finally:
            ready.wait()
        with card:
            calls = engines.values()
            turns = [[min(seconds(call) for _ in range(10)) for call in calls] for _ in range(9)]
    times = dict(zip(engines, map(statistics.median, zip(*turns))))
    cells = " | ".join(f"{engine} {value * 1e3:.3f} ms" for engine, value in times.items())
    ratio = min(list(times.values())[:-1]) / times["nncomp"]
    print(f"{name}, batch {batch}: {cells} | ratio {ratio:.2f} | error {error:.1e}", flush=True)
    return ratio, error <= LIMITS["float16"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--only", choices=["check", "time"])
    args = parser.parse_args()
    if not (nncomp.cuda().exist and torch.cuda.is_available()):
        parser.error("this needs an NVIDIA GPU, and a build of PyTorch for it")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, flush=True)
    checked = [] if args.only == "time" else args.names
    timed = [] if args.only == "check" else [x for x in args.names if x != "mobilenet-v2"]
    context = multiprocessing.get_context("spawn")
    workers = len(checked) * len(LIMITS) + len(timed) * len(NEEDED)
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(max(workers, 1), context) as pool,
    ):
        ready, card = manager.Barrier(len(timed) * len(NEEDED) + 1, timeout=3600), manager.Lock()
        races = {n: [pool.submit(race, name, n, ready, card) for name in timed] for n in NEEDED}
        checks = [pool.submit(check, name, precision) for name in checked for precision in LIMITS]
        concurrent.futures.wait(checks)
        ready.wait()
        ready.wait()
        passed = all(future.result() for future in checks)
        for batch, futures in races.items() if timed else ():
            ratios, right = zip(*(future.result() for future in futures))
            mean = statistics.geometric_mean(ratios)
            print(f"batch {batch}: {mean:.2f}x the fastest other; {NEEDED[batch]} is the aim")
            passed &= all(right) and mean >= NEEDED[batch]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
