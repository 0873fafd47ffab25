"""How time, memory and compile time grow, and what symbolic sizes cost.

python benchmarks/scaling.py
"""

import statistics
import time

import numpy as np
import zoo
from symbolic_sizes import sentences

import nncomp
from nncomp.examples import small_transformer
from nncomp.ir import dims
from nncomp.lowering.program import make_program
from nncomp.passes import default_pipeline
from nncomp.passes.settings import Settings
from nncomp.targets import resolve_target


def time_ratio(first, second, seconds=2.0):
    """The second call's time over the first's, the median of interleaved pairs."""
    ratios, deadline = [], time.perf_counter() + seconds
    while len(ratios) < 7 or time.perf_counter() < deadline:
        times = []
        for call in (first, second):
            call()  # so that each meets its own data in the caches
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        ratios.append(times[1] / times[0])
    return statistics.median(ratios)


def program_for(name, feeds):
    target = resolve_target("cpu")
    graph = nncomp.load(zoo.build(name) / "model.onnx", shapes=shapes_of(feeds))
    return make_program({"main": graph}, default_pipeline(), Settings(target)).main


def arena_bytes(name, feeds):
    return sum(max(slot) for slot in program_for(name, feeds).slots)


def shapes_of(feeds):
    return {name: data.shape for name, data in feeds.items()}


def runner(name, feeds, *, pinned=True, threads=None):
    shapes = shapes_of(feeds) if pinned else None
    module = nncomp.compile(zoo.build(name) / "model.onnx", shapes=shapes).load(threads)
    return lambda: module.run(feeds)


def images(batch):
    return {"pixel_values": zoo.normal(batch, 3, 224, 224)}


def tasks_by_share_of_work(name, feeds):
    """The fewest tasks in a kernel, among the kernels that do nine tenths of the work."""
    phases = [phase for step in program_for(name, feeds).steps for phase in step.kernel.phases]
    phases.sort(key=lambda phase: -dims.typical(phase.tasks.extent))
    work = np.cumsum([phase.cycles for phase in phases])
    return phases[np.searchsorted(work, 0.9 * work[-1])].tasks.extent


def compile_seconds(layers):
    graph, start = small_transformer(layers), time.perf_counter()
    nncomp.compile(graph)
    return time.perf_counter() - start


def main():
    for length in (8, 32, 128, 512):
        feeds = sentences(1, length)
        ratio = time_ratio(runner("minilm", feeds), runner("minilm", feeds, pinned=False))
        print(f"minilm at length {length}: symbolic takes {ratio:.2f}x the time of pinned")
    for name, one, ten in (
        ("minilm", sentences(1, 128), sentences(10, 128)),
        ("resnet50-symbolic", images(1), images(10)),
    ):
        ratio = time_ratio(runner(name, one), runner(name, ten))
        arena = arena_bytes(name, ten) / arena_bytes(name, one)
        print(f"{name}, ten times the batch: {ratio:.1f}x the time, {arena:.1f}x the arena")
        print(f"{name}, batch 1: at least {tasks_by_share_of_work(name, one)} tasks a kernel")
    arena = arena_bytes("minilm", sentences(1, 512)) / arena_bytes("minilm", sentences(1, 64))
    print(f"minilm, eight times the length: {arena:.1f}x the arena")
    compile_seconds(1)  # imports, and the support library
    ratio = compile_seconds(600) / compile_seconds(60)
    print(f"600 layers against 60: {ratio:.1f}x the compile time")
    feeds, cores = sentences(1, 32), nncomp.compile(small_transformer(1)).load().threads
    ratio = time_ratio(runner("minilm", feeds), runner("minilm", feeds, threads=4 * cores))
    print(f"minilm, asking for {4 * cores} threads on {cores} cores: {ratio:.2f}x the time")


if __name__ == "__main__":
    main()
