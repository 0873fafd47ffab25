"""Times the schedules that a product could have, and keeps the fastest in a cache file."""

import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nncomp import files
from nncomp.codegen.llvm.build import build_artifact
from nncomp.ir import Graph, Value, dims, ops
from nncomp.ir.graph import walk
from nncomp.ir.target import MATRIX_EXTENSIONS, Target
from nncomp.ir.types import INT8S
from nncomp.ir.value import named
from nncomp.lowering.program import make_program
from nncomp.lowering.weights import WeightPool
from nncomp.passes.default import default_pipeline
from nncomp.passes.select import takes_schedule
from nncomp.passes.settings import Settings
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import SCHEDULES
from nncomp.schedules.cpu.microkernels import FLOAT32, MOST_VECTORS, paired_kernel
from nncomp.tools.cache_folder import user_caches

CACHE_VERSION = 1
_LEAST_FLOPS = 1e6  # a smaller product is over in microseconds
_LEAST_GAIN = 0.03  # over the formula's choice; less is noise
_BYTES_PER_BATCH = 1 << 30  # of the candidates that are compiled and timed together
_SECONDS_PER_BATCH = 0.5


def default_cache() -> Path:
    return user_caches() / "tuning.json"


class Tuner:
    def __init__(self, target: Target, processor: str, cache: Path) -> None:
        self._target, self._cache = target, files.user_path(cache)
        # A matrix extension changes only some products, so it is in their keys instead.
        extensions = (x for x in target.extensions if x not in MATRIX_EXTENSIONS.values())
        parts = (processor, target.name, *extensions, len(os.sched_getaffinity(0)))
        self._cpu = " ".join(map(str, parts))
        self._known = self._read().get(self._cpu, {})

    def choose(self, node: Value) -> Choices:
        tunable = _is_tunable(node, self._target)
        return _choices(self._known.get(_key(node, self._target), {}) if tunable else {})

    def tune(self, graph: Graph, progress: Callable[[int, int], None]) -> Graph:
        """Time each product that the cache does not know. An interrupted run keeps its results."""
        nodes = {_key(x, self._target): x for x in graph.values if _is_tunable(x, self._target)}
        new = [key for key in nodes if key not in self._known]
        for done, key in enumerate(new):
            progress(done, len(new))
            fields = dataclasses.asdict(self._fastest(nodes[key])).items()
            self._known[key] = {name: choice for name, choice in fields if choice is not None}
            self._write()
        return graph

    def _fastest(self, node: Value) -> Choices:
        sample = _stand_in(node)
        candidates = _candidates(sample, self._target)
        footprint = 4 * sum(dims.typical(x.type.bytes) for x in (sample, *sample.operands))
        per_batch = max(_BYTES_PER_BATCH // footprint, 1)
        gains = {Choices(): 1 + _LEAST_GAIN}
        for start in range(0, len(candidates), per_batch):
            batch = [Choices(), *candidates[start : start + per_batch]]
            seconds = self._time(node, batch)
            gains |= dict(zip(batch[1:], seconds[0] / seconds[1:]))
        return max(gains, key=gains.__getitem__)

    def _time(self, node: Value, batch: list[Choices]) -> np.ndarray:
        """The candidates run as one model: they meet the same noise, and evict each other's
        weights as the layers of a real model do."""
        outputs = {}
        for number in map(str, range(len(batch))):
            with named(number):
                outputs[number] = _channels_last(_stand_in(node))
        graph = Graph([x for x in walk(outputs.values()) if isinstance(x, ops.Input)], outputs)
        settings = Settings(self._target, choose=lambda value: batch[int(value.name)])
        passes = default_pipeline()["select_schedules":]
        program = make_program({"main": graph}, passes, settings, pool=WeightPool(merges=False))
        function = build_artifact(program, self._target).load()["main"]
        inputs = {
            x.label: np.ones(dims.static(x.shape), numpy_dtype(x.dtype)) for x in graph.inputs
        }
        runs: list[np.ndarray] = []
        deadline = time.perf_counter() + _SECONDS_PER_BATCH
        while len(runs) < 7 or time.perf_counter() < deadline:
            runs.append(np.diff(function.time_steps(inputs)[0]))
        return np.bincount(
            [int(step.name) for step in program.main.steps], np.median(runs[2:], axis=0)
        )

    def _read(self) -> dict[str, dict[str, dict[str, int]]]:
        try:
            stored = json.loads(self._cache.read_bytes())
            if stored["version"] > CACHE_VERSION:
                raise ValueError("it is from a newer nncomp")
            if others := stored.keys() - {"version", "cpus"}:
                raise ValueError(f"it also holds {min(others)!r}")
            for entries in stored["cpus"].values():
                for entry in entries.values():
                    _choices(entry)
            return stored["cpus"]
        except FileNotFoundError:
            return {}
        except (
            AttributeError,
            LookupError,
            OSError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise InputError(f"{self._cache} is not a usable tuning cache ({error})") from error

    def _write(self) -> None:
        cpus = self._read()  # another process may have added to it
        cpus[self._cpu] = cpus.get(self._cpu, {}) | self._known
        with files.failing_to(f"save {self._cache}"):
            self._cache.parent.mkdir(parents=True, exist_ok=True)
        stored = {"version": CACHE_VERSION, "cpus": cpus}
        files.write_text(self._cache, json.dumps(stored, indent=1))


def _choices(entry: dict[str, Any]) -> Choices:
    limits = {
        "vectors": MOST_VECTORS,
        "rows": 64,
        "block_rows": 1 << 20,
        "winograd": 4,
        "paired": 1,
    }
    known = {name: choice for name, choice in entry.items() if name in limits}
    if not all(
        type(choice) is int and 0 <= choice <= limits[name] for name, choice in known.items()
    ):
        raise ValueError(f"{entry} is out of range")
    return Choices(**known)


def _is_tunable(node: Value, target: Target) -> bool:
    if not isinstance(node, ops.MatMul | ops.Conv) or not takes_schedule(node, target):
        return False
    return 2 * dims.typical(node.type.size * dims.product(node.extents)) >= _LEAST_FLOPS


def _key(node: Value, target: Target) -> str:
    def describe(x: object) -> str:
        if not isinstance(x, Value):
            return str(x)
        shape = list(map(dims.typical, x.shape))
        kind = "constant " if x.follows_from_constants else ""
        return f"{kind}{products.stored_type(x)}{shape}"

    key = f"{node.op}({', '.join(map(describe, node.arguments().values()))})"
    extension = target.matrix_extension(products.stored_type(node.operands[0]))
    if _may_pair(node, target):  # an entry from before the paired step did not try it
        return f"{key} paired"
    return f"{key} {extension}" if extension else key


def _may_pair(node: Value, target: Target) -> bool:
    weights = node.operands[1]
    fixed = weights.follows_from_constants and products.stored_type(weights) == "float32"
    return fixed and target.has_spare_adders


def _channels_last(y: Value) -> Value:
    return ops.Transpose(y, (0, *range(2, y.rank), 1)) if isinstance(y, ops.Conv) else y


def _stand_in(node: Value) -> Value:
    """The node alone, at typical sizes, on operands of its own in their usual layouts."""

    def operand(position: int, x: Value) -> Value:
        shape, dtype = tuple(map(dims.typical, x.shape)), products.stored_type(x)
        source: Value = ops.Input("", dtype, shape)
        if isinstance(x, ops.Constant) and dtype in INT8S:  # their range decides the kernel
            source = ops.Constant(x.data.copy())
        elif x.follows_from_constants:
            source = ops.Constant(np.ones(shape, numpy_dtype(dtype)))
        elif isinstance(node, ops.Conv) and not position and shape[1] > 4:
            source = ops.Input(f"{source.name}.x", dtype, (shape[0], *shape[2:], shape[1]))
            source = ops.Transpose(source, (0, x.rank - 1, *range(1, x.rank - 1)))
        else:
            source = ops.Input(f"{source.name}.{position}", dtype, shape)
        return ops.cast(source, x.dtype)

    operands = list(itertools.starmap(operand, enumerate(node.operands)))
    sizes = {
        symbol: dims.typical(dims.of(symbol))
        for x in node.operands
        for symbol in dims.symbols(*x.shape)
    }
    return dataclasses.replace(node.rebuilt(operands, dict(sizes)), name=operands[0].name)


def _candidates(node: Value, target: Target) -> list[Choices]:
    """One for each distinct kernel, apart from the formula's."""

    def space() -> Iterator[Choices]:
        yield Choices()
        micro = paired_kernel(target) if _may_pair(node, target) else None
        plain = functools.partial(Choices, paired=0 if micro else None)
        for winograd, vectors in itertools.product((0, 2, 4), range(1, MOST_VECTORS + 1)):
            yield plain(vectors, winograd=winograd)
            if vectors > 1 and not winograd:
                yield plain(vectors, FLOAT32.tallest(target, vectors) - 1, winograd=0)
                yield from (plain(vectors, None, rows, 0) for rows in (24, 96, 192, 1024))
        for winograd, rows in itertools.product((0, 2, 4), micro.heights if micro else ()):
            yield from (Choices(None, rows, block, winograd, 1) for block in (None, 96, 1024))

    distinct: dict[object, Choices] = {}
    for choices in space():
        scheduled = next(filter(None, (s(node, target, choices) for s in SCHEDULES[type(node)])))
        kernels = (x for x in walk([scheduled]) if isinstance(x, ops.Scheduled))
        distinct.setdefault(tuple(x.signature(lambda x: x.type) for x in kernels), choices)
    return list(distinct.values())[1:]
