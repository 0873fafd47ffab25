"""Many calls, many loads and many damaged files. It fails on a wrong result, a leak or a crash.

python benchmarks/soak.py [--long]
"""

import argparse
import collections
import ctypes
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import nncomp
from nncomp.examples import small_transformer
from nncomp.ir import evaluate

THREADS = 4
FILES = "model.nnc", "libmodel.so"
# What the allocators' caches and the gaps in four threads' heaps come to, however long the run.
SLACK = {"allocated kB": 512, "Python objects": 1000, "resident kB": 16_000}


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in names.split()]


def prepare(folder):
    """Inputs of many shapes, each with its result."""
    artifact = nncomp.compile(graph := small_transformer(1))
    artifact.save(folder / FILES[0])
    artifact.export_library(folder / FILES[1])
    module, numbers, cases = artifact.load(threads=1), np.random.default_rng(0), []
    for shape in numbers.integers(1, (4, 48), (100, 2)):
        tokens = numbers.integers(0, 1000, shape)
        cases.append((tokens, result := module(tokens).numpy()))
        np.testing.assert_allclose(result, evaluate(graph, {"tokens": tokens})["states"], atol=1e-4)
    return cases


def check(module, case):
    assert np.array_equal(module(case[0]), case[1]), "a result changed"


def resources():
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Heap
    heap = mallinfo()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "allocated kB": (heap.uordblks + heap.hblkhd) // 1024,
        "Python objects": sys.getallocatedblocks(),
        "resident kB": int(status["VmRSS"].split()[0]),
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mapped files": sum("/" in line for line in maps),
    }


def growth(work, count):
    """Over `count` rounds of work, after a tenth as many to warm up."""
    work(count // 10)
    before = resources()
    work(count)
    grown = {name: amount - before[name] for name, amount in resources().items()}
    assert all(amount <= SLACK.get(name, 0) for name, amount in grown.items()), grown
    return "growth in " + ", ".join(f"{name} {amount}" for name, amount in grown.items())


def calls(folder, cases, count):
    module = nncomp.load_module(folder / FILES[0])

    def refusal():
        try:
            module(np.array([[1000]]))
        except nncomp.NncompError:
            return
        raise AssertionError("a token outside the table was accepted")

    def caller(seed, count):
        for number, case in enumerate(random.Random(seed).choices(cases, k=count)):
            check(module, case)
            if number % 100 == 0:
                refusal()

    def work(count):
        list(pool.map(caller, range(count, count + THREADS), [count // THREADS] * THREADS))
        for _ in range(THREADS):  # each frees a workspace, whose size depends on the last shapes
            refusal()

    with ThreadPoolExecutor(THREADS) as pool:
        return growth(work, count)


def loads(folder, cases, count):
    def work(count):
        for number in range(count):
            module = nncomp.load_module(folder / FILES[number % 2], mmap=number % 4 < 2)
            check(module, cases[number % 5])

    return growth(work, count)


def damage(whole, landmarks, choices):
    """Half of the time near a header, since nearly all of a file is weights."""
    at = choices.choice(landmarks) + int(choices.expovariate(1 / 100))
    at = choices.choice([at, choices.randrange(len(whole))]) % len(whole)
    size = 1 << choices.randrange(13)
    end, replacement = choices.choice(
        [
            (at + 1, bytes([whole[at] ^ 1 << choices.randrange(8)])),
            (at + size, choices.randbytes(size)),
            (at + size, bytes(size)),
            (at + size, b""),
            (at, choices.randbytes(size)),
            (len(whole), b""),
        ]
    )
    return whole[:at] + replacement + whole[end:]


def corruptions(folder, cases, count):
    outcomes, path = collections.Counter(), folder / "damaged"
    with zipfile.ZipFile(folder / FILES[0]) as container:
        headers = [member.header_offset for member in container.infolist()]
    files = [(folder / name).read_bytes() for name in FILES]
    shift = files[1].index(b"PK\x03\x04")
    for seed in range(count):
        whole = files[seed % 2]
        landmarks = [0, -200, -2000, whole.rindex(b"PK\x05\x06") - 200]
        landmarks += [shift] if seed % 2 else headers
        path.unlink(missing_ok=True)
        path.write_bytes(damage(whole, landmarks, random.Random(seed)))
        try:
            module = nncomp.load_module(path, verify=True)
        except nncomp.NncompError:
            outcomes["refused"] += 1
        else:
            check(module, cases[seed % len(cases)])
            outcomes["right"] += 1
    return f"{outcomes['refused']} refused, and {outcomes['right']} gave the right result"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="ten times as much")
    scale = 10 if parser.parse_args().long else 1
    with tempfile.TemporaryDirectory() as temporary:
        examples = prepare(Path(temporary))
        for phase, rounds in ((calls, 10_000), (loads, 100), (corruptions, 100)):
            # A new process, where no memory that the compiler freed can hide a leak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(phase, Path(temporary), examples, scale * rounds)
                print(f"{scale * rounds:,} {phase.__name__}: {job.result()}", flush=True)
