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
from pathlib import Path

import gpu_timing
import torch
import transformers
import zoo

import nncomp

LIMITS = {"float32": 1e-4, "float16": 1e-2}
BATCHES = 1, 32
GROUPS = {  # the models, and the geometric mean to reach at each batch size
    "tuned": (("resnet50", "bert-base", "vit-base"), (1.2, 0.6)),
    "untuned": (("convnext-tiny", "swin-tiny", "t5-encoder"), (1.5, 1.1)),
    "long": (("whisper-encoder",), (1.0, 1.0)),
}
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


def whisper_encoder():
    """Of whisper-base's sizes. It attends to 1,500 keys."""
    torch.manual_seed(0)
    sizes = {"encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    config = transformers.WhisperConfig(d_model=512, decoder_attention_heads=8, **sizes)
    return transformers.WhisperModel(config).encoder


MODELS = {
    "resnet50": resnet,
    "mobilenet-v2": lambda: classifier("MobileNetV2", num_labels=1000, tf_padding=False),
    "bert-base": lambda: zoo.seeded("BertModel", "BertConfig"),
    "vit-base": vit,
    "convnext-tiny": lambda: classifier("ConvNext", num_labels=1000, layer_scale_init_value=0.1),
    "swin-tiny": lambda: classifier("Swin", num_labels=1000),
    "t5-encoder": lambda: zoo.seeded("T5EncoderModel", "T5Config"),
    "whisper-encoder": whisper_encoder,
}


def seeded(name):
    """Fresh biases are 0 and fresh gains 1, which nncomp would drop. Trained ones are neither."""
    model = MODELS[name]().eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def feeds_for(name, batch):
    if name == "whisper-encoder":
        return {"input_features": zoo.normal(batch, 80, 3000)}
    if name in ("bert-base", "t5-encoder"):
        return zoo.tokens(batch, 128)
    return {"pixel_values": zoo.normal(batch, *IMAGE.shape[1:])}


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
    return model, feeds, call, gpu_timing.relative_error(result, reference(*arguments))


def check(name, precision):
    error = prepared(name, 1, precision)[-1]
    print(f"{name} {precision}: error {error:.1e}, limit {LIMITS[precision]:.0e}", flush=True)
    return error <= LIMITS[precision]


def race(name, batch, ready, card):
    """nncomp's speed over that of the fastest other engine, and whether it was right."""
    with contextlib.ExitStack() as waits:
        waits.callback(ready.wait)  # for the last timing, which a process that exits would disturb
        try:
            model, feeds, call, error = prepared(name, batch, "float16")
            model, arguments = on_card(model, feeds, torch.float16)
            model = model.to(memory_format=torch.channels_last)
            engines = gpu_timing.torch_engines(model, arguments, card) | {"nncomp": call}
            torch.cuda.synchronize()
        finally:
            ready.wait()
        with card:
            times = gpu_timing.in_turns(engines)
    return gpu_timing.report(f"{name}, batch {batch}", times, error), error <= LIMITS["float16"]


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
    workers = len(checked) * len(LIMITS) + len(timed) * len(BATCHES)
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(max(workers, 1), context) as pool,
    ):
        ready, card = manager.Barrier(len(timed) * len(BATCHES) + 1, timeout=3600), manager.Lock()
        races = {(x, n): pool.submit(race, x, n, ready, card) for x in timed for n in BATCHES}
        checks = [pool.submit(check, name, precision) for name in checked for precision in LIMITS]
        concurrent.futures.wait(checks)
        ready.wait()
        ready.wait()
        passed = all(future.result() for future in checks)
        for group, (names, aims) in GROUPS.items():
            for batch, aim in zip(BATCHES, aims) if set(names) <= set(timed) else ():
                mean = statistics.geometric_mean(races[name, batch].result()[0] for name in names)
                print(f"{group}, batch {batch}: {mean:.2f}x the fastest other; {aim} is the aim")
                passed &= mean >= aim
        passed &= all(future.result()[1] for future in races.values())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
