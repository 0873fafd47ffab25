"""Check and time nncomp on a GPU, beside PyTorch, with no network.

    python benchmarks/gpu.py [--only check|time] [NAME ...]

The architectures come from their configs, with seeded weights. "check" compares float32 and float16
results with PyTorch's float32. "time" runs float16 with device tensors in and out; every engine's
call ends when the card is done. nncomp's inputs and outputs stay float32, as its models' do.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import zoo

import nncomp

LIMITS = {"float32": 1e-4, "float16": 1e-2}
NEEDED = {1: 1.2, 32: 0.6}  # the geometric mean to reach at each batch size
IMAGE = zoo.IMAGE["pixel_values"]


def classifier(name, **options):
    return zoo.untrained(f"{name}ForImageClassification", f"{name}Config", IMAGE, **options)


MODELS = {
    "resnet50": lambda: classifier("ResNet", num_labels=1000),
    "mobilenet-v2": lambda: classifier("MobileNetV2", num_labels=1000, tf_padding=False),
    "bert-base": lambda: zoo.seeded("BertModel", "BertConfig"),
    "vit-base": lambda: classifier("ViT", num_labels=1000),
}


def feeds_for(name, batch):
    images = {"pixel_values": zoo.normal(batch, *IMAGE.shape[1:])}
    return zoo.tokens(batch, 128) if name == "bert-base" else images


def exported(name, model):
    """The graph with a symbolic batch, so that one export serves every size."""
    with tempfile.TemporaryDirectory() as folder:
        zoo.export(Path(folder), model, feeds_for(name, 2), symbolic={0: "batch"})
        return nncomp.load(Path(folder, "model.onnx"))


def compiled(graph, feeds, precision):
    """A call on device tensors, and the tensor that it writes."""
    shapes = {name: data.shape for name, data in feeds.items()}
    module = nncomp.compile(graph, "cuda", shapes=shapes, precision=precision).load()
    inputs = {name: nncomp.array(data, "cuda") for name, data in feeds.items()}
    outputs = module.run(inputs)
    return lambda: module.dispatch(inputs, outputs), torch.from_dlpack(outputs["output"])


def on_card(model, feeds, dtype):
    tensors = (torch.from_numpy(data).cuda() for data in feeds.values())
    arguments = [x.to(dtype) if x.is_floating_point() else x for x in tensors]
    return zoo.first_output(copy.deepcopy(model), list(feeds)).to("cuda", dtype), arguments


def check(name, model, graph):
    feeds = feeds_for(name, 1)
    reference, arguments = on_card(model, feeds, torch.float32)
    expected, passed = reference(*arguments), True
    for precision, limit in LIMITS.items():
        error = ((compiled(graph, feeds, precision)[1] - expected).norm() / expected.norm()).item()
        print(f"{name} {precision}: relative error {error:.1e}, limit {limit:.0e}", flush=True)
        passed &= error <= limit
    return passed


def torch_engines(model, feeds):
    model, arguments = on_card(model, feeds, torch.float16)
    model = model.to(memory_format=torch.channels_last)
    yield "eager", lambda: model(*arguments)
    with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up off the default stream
        model(*arguments)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(*arguments)
    yield "CUDA graph", graph.replay
    torch.compiler.reset()
    fast = torch.compile(model, mode="reduce-overhead", dynamic=False)
    yield "torch.compile", lambda: fast(*arguments)


def seconds(call):
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def race(name, model, graph, batch):
    feeds = feeds_for(name, batch)
    engines = dict(torch_engines(model, feeds), nncomp=compiled(graph, feeds, "float16")[0])
    turns = [[min(seconds(call) for _ in range(10)) for call in engines.values()] for _ in range(9)]
    times = dict(zip(engines, map(statistics.median, zip(*turns))))
    cells = " | ".join(f"{engine} {value * 1e3:.3f} ms" for engine, value in times.items())
    ratio = min(list(times.values())[:-1]) / times["nncomp"]
    print(f"{name}, batch {batch}: {cells} | ratio {ratio:.2f}", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--only", choices=["check", "time"])
    args = parser.parse_args()
    if not (nncomp.cuda().exist and torch.cuda.is_available()):
        parser.error("this needs an NVIDIA GPU, and a build of PyTorch for it")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    passed, ratios = True, {batch: [] for batch in NEEDED}
    for name in args.names:
        graph = exported(name, model := MODELS[name]().eval())
        if args.only != "time":
            passed &= check(name, model, graph)
        for batch in NEEDED if args.only != "check" and name != "mobilenet-v2" else ():
            ratios[batch].append(race(name, model, graph, batch))
    for batch, found in ratios.items():
        if found:
            mean = statistics.geometric_mean(found)
            print(
                f"batch {batch}: {mean:.2f}x the fastest of the others; {NEEDED[batch]} is the aim"
            )
            passed &= mean >= NEEDED[batch]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
