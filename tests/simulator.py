"""Runs generated source without a GPU, under numba's CUDA simulator.

These are the intrinsics in NumPy, written from the PTX manual. They test the schedules, not the
PTX. They are strict where a card would fail or race: bounds and alignment are checked, shared
memory starts as NaN, and a copy lands or `wgmma` reads only when it is awaited.
"""

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from simulated_threads import WARP, current, exchange_in_warp, run_grid


def launch(
    source: str, name: str, blocks: int, threads: int, shared_bytes: int, arguments: Sequence[Any]
) -> None:
    """Pointers are arrays of the type that the kernel stores."""
    namespace = dict(NAMESPACE)
    exec(source, namespace)

    def kernel(cuda: Any) -> None:
        namespace["cuda"], current.copies, current.products = cuda, [[]], []
        with np.errstate(all="ignore"):
            namespace[name](*arguments)

    run_grid(kernel, blocks, threads, shared_bytes)


def _span(memory: np.ndarray, offset: int, count: int) -> np.ndarray:
    if offset % count or not 0 <= offset <= len(memory) - count:
        raise IndexError(f"{count} elements at {offset} of {len(memory)}: unaligned or outside")
    return memory[offset : offset + count]


def _loader(count: int) -> Callable[..., Any]:
    def load(memory: np.ndarray, offset: int, wanted: bool) -> Any:
        lanes = _span(memory, offset, count) if wanted else np.zeros(count, memory.dtype)
        return tuple(lanes) if count > 1 else lanes[0]

    return load


def _store(memory: np.ndarray, offset: int, value: Any, wanted: bool) -> None:
    if wanted:
        _span(memory, offset, len(value) if isinstance(value, tuple) else 1)[:] = value


def _copy_async(target: np.ndarray, at: int, source: np.ndarray, start: int, wanted: bool) -> None:
    count = 16 // target.itemsize
    (place := _span(target, at, count)).view(np.uint8)[:] = 0xFF
    current.copies[-1].append((place, _span(source, start, count) if wanted else 0))


def _await_copies(pending: int) -> None:
    while len(current.copies) - 1 > pending:
        for place, data in current.copies.pop(0):
            place[:] = data


def _report(errors: np.ndarray, check: int, *values: int) -> None:
    if not errors[0]:
        errors[:3] = check + 1, *values


def _load_matrices(transposed: bool) -> Callable[..., Any]:
    def distribute(rows: list[np.ndarray]) -> np.ndarray:
        """Lane t gets word t % 4 of row t // 4 of each matrix."""
        matrices = np.reshape(rows, (4, 8, -1))
        matrices = matrices.swapaxes(1, 2) if transposed else matrices
        return matrices.copy().view(np.int32).reshape(4, WARP).T

    def load(memory: np.ndarray, offset: int) -> Any:
        return tuple(exchange_in_warp(_span(memory, offset, 16 // memory.itemsize), distribute))

    return load


def _multiplier(left_type: Any, right_type: Any, sum_type: Any) -> Callable[..., Any]:
    group, place = np.divmod(np.arange(WARP)[:, None], 4)
    pack, cell = 4 // np.dtype(left_type).itemsize, np.arange(8)
    word, part = np.divmod(np.arange(4 * pack), pack)
    depth = place * pack + part
    lefts = group + word % 2 * 8, depth + word // 2 * 4 * pack
    rights = depth + word % 2 * 4 * pack, group + word // 2 * 8
    results = group + cell // 2 % 2 * 8, place * 2 + cell % 2 + cell // 4 * 8

    def multiply(given: list[Any]) -> np.ndarray:
        words, other_words, sums = zip(*given)
        left, right = np.zeros((16, 8 * pack), sum_type), np.zeros((8 * pack, 16), sum_type)
        left[lefts] = np.array(words, np.int32).view(left_type)
        right[rights] = np.array(other_words, np.int32).view(right_type)
        return np.array(sums, sum_type) + (left @ right)[results]

    return lambda *operands: tuple(exchange_in_warp(operands, multiply))


def _swizzle(offset: Any) -> Any:
    return offset ^ (offset >> 6 & 7) << 3


@dataclass(frozen=True)
class _Running:
    """Sums that `wgmma` is still adding to."""

    count: int
    finish: Callable[[], Any]


def _await_products(pending: int) -> None:
    while len(current.products) > pending:
        current.products.pop(0)()


def _await_product(pending: int, sums: Any) -> Any:
    _await_products(pending)
    if not isinstance(sums, _Running):
        return sums
    assert sums.finish not in current.products, "the wait does not cover this product"
    return sums.finish()


def _group_multiplier(dtype: Any, transposed: bool, first: bool) -> Callable[..., Any]:
    def read(descriptor: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        memory, start, panel = descriptor
        places = start + rows[:, None] * 64 + columns // 64 * panel + columns % 64
        return memory[_swizzle(places)].view(dtype).astype(np.float32)

    def gather_rows(words: list[Any]) -> np.ndarray:
        """Four neighbours hold two rows between them. It gives each thread [steps, 2, 16]."""
        pairs = np.array(words, np.int32).view(dtype).reshape(8, 4, -1, 2, 2, 2)
        return pairs.transpose(0, 2, 4, 3, 1, 5).reshape(8, -1, 2, 16).astype("f4").repeat(4, 0)

    def start(lefts: Any, rights: Any, sums: Any) -> Any:
        """A thread has two rows, and of each a pair of neighbours in every eight columns."""
        earlier = sums if isinstance(sums, _Running) else _Running(len(sums), lambda: sums)
        thread, depth, number = current.thread % 128, np.arange(16), np.arange(earlier.count // 2)
        rows = thread // WARP * 16 + thread % WARP // 4 + np.array([0, 8])
        columns = number // 2 * 8 + thread % 4 * 2 + number % 2
        described = isinstance(lefts[0], tuple)
        lefts = lefts if described else exchange_in_warp(lefts, gather_rows)

        @functools.cache
        def finish() -> Any:
            product = sum(
                (read(left, rows, depth) if described else left)
                @ (read(right, columns, depth).T if transposed else read(right, depth, columns))
                for left, right in zip(lefts, rights)
            )
            product = np.reshape(product, (2, -1, 2)).swapaxes(0, 1).ravel()
            return tuple(product if first else product + earlier.finish())

        current.products.append(finish)
        return _Running(earlier.count, finish)

    return start


def _shuffle(value: Any, distance: int) -> Any:
    return exchange_in_warp(value, lambda given: [given[n ^ distance] for n in range(WARP)])


def _unpack(width: int, words: Any, zero: Any) -> Any:
    integers = np.array(words, np.uint32).reshape(-1, 1) >> np.arange(0, 32, width) & 2**width - 1
    return tuple(integers.ravel().astype(np.float32) - zero)


def _each(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return tuple(
        map(function, *(x if isinstance(x, tuple) else itertools.repeat(x) for x in operands))
    )


def _cast(dtype: Any) -> Callable[[Any], Any]:
    return lambda x: x if type(x) is dtype else np.asarray(x).astype(dtype)[()]


def _library_function(name: str) -> Callable[..., Any]:
    name = name if name == "erf" else name.removesuffix("f")
    return getattr(np, name, None) or (lambda x: type(x)(getattr(math, name)(x)))


class _Library(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _library_function(name)


_HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
NAMESPACE: dict[str, Any] = {
    **{f"{s}int{n}": _cast(getattr(np, f"{s}int{n}")) for s in ("", "u") for n in (8, 16, 32, 64)},
    **{"float32": np.float32, "float64": np.float64, "inf": math.inf, "nan": math.nan},
    **{f"to_{n}": lambda x, t=t: np.array(x, t).view(np.uint16)[()] for n, t in _HALVES.items()},
    **{
        f"pairs_to_{n}": lambda x, t=t: tuple(np.array(x, t).view("u2")) for n, t in _HALVES.items()
    },
    **{f"from_{n}": lambda x, t=t: np.float32(np.array(x).view(t)) for n, t in _HALVES.items()},
    **{f"mma_{name}": _multiplier(t, t, np.float32) for name, t in _HALVES.items()},
    "mma_uint8": _multiplier(np.uint8, np.int8, np.int32),
    **{f"load{count}": _loader(count) for count in (1, 2, 4, 8)},
    "libdevice": _Library(),
    "select": lambda condition, a, b: a if condition else b,
    "fma": lambda a, b, c: type(c)(np.float64(a) * b + c),
    "each": _each,
    "operator": operator,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "remainder": np.fmod,
    "unsigned_quotient": lambda a, b: np.int32(int(a) % 2**32 // int(b)),
    "bitcast": lambda x, like: x.view(like.dtype),
    "shared_memory": lambda start, like: current.block.shared[start:].view(like.dtype),
    "store": _store,
    "report": _report,
    **dict.fromkeys(("barrier", "meet"), lambda: current.block.barrier.exchange(None, list)),
    "copy_async": _copy_async,
    "commit_copies": lambda: current.copies.append([]),
    **{f"await_copies{count}": functools.partial(_await_copies, count) for count in range(12)},
    "prefetch": lambda memory, at, size: memory[at + size // memory.itemsize - 1],
    **dict.fromkeys(("follow_launch", "publish"), lambda: None),
    **{"exp2": np.exp2, "maximum": np.maximum, "minimum": np.minimum},
    "shuffle": _shuffle,
    "uniform": lambda value: exchange_in_warp(value, lambda given: given[:1] * WARP),
    "swizzle": _swizzle,
    "describe_matrix": lambda *descriptor: descriptor,
    **{f"await_product_{count}": functools.partial(_await_product, count) for count in range(2)},
    "await_products1": functools.partial(_await_products, 1),
    **{
        f"wgmma_{name}{order}_{mode}": _group_multiplier(dtype, bool(order), mode == "first")
        for name, dtype in _HALVES.items()
        for order, mode in itertools.product(("", "_transposed"), ("add", "first"))
    },
    **{f"unpack_{width}": functools.partial(_unpack, width) for width in (4, 8)},
    "as_words": lambda halves: tuple(np.array(halves, np.uint16).view(np.int32)),
    "load_matrices": _load_matrices(transposed=False),
    "load_matrices_transposed": _load_matrices(transposed=True),
}
