"""Reads and checks large weights on several cores, since a process waits for that as it starts."""

import math
import os
import threading
import zlib
from collections.abc import Callable
from typing import Any

_CHUNK_BYTES = 256 << 10  # checked while it is still in the cache
_LEAST_PART_BYTES = 16 << 20
_MOST_THREADS = 8  # more only wait for memory
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # CRC-32's, whose highest bit is the constant term


def _times(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        product ^= b if a & _ONE >> power else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


def joined_crc(first: int, second: int, second_bytes: int) -> int:
    """The CRC-32 of two runs of bytes: the first's is multiplied by x for each later bit."""
    factor = _ONE >> 8
    for bit in range(second_bytes.bit_length()):
        first = _times(first, factor) if second_bytes >> bit & 1 else first
        factor = _times(factor, factor)
    return first ^ second


def _at_once(function: Callable[[int], int], items: range) -> list[int]:
    results: dict[int, Any] = {}

    def work(item: int) -> None:
        try:
            results[item] = function(item)
        except Exception as error:
            results[item] = error

    threads = []
    for item in items[1:]:
        try:
            (thread := threading.Thread(target=work, args=[item])).start()
            threads.append(thread)
        except RuntimeError:  # the process may start no more
            work(item)
    work(items[0])
    for thread in threads:
        thread.join()
    for result in results.values():
        if isinstance(result, Exception):
            raise result
    return [results[item] for item in items]


def read_into(data: memoryview, descriptor: int | None, start: int, verify: bool) -> int:
    """Fills `data` from the file, if one is given. With `verify`, it gives the CRC-32 of `data`."""
    if not data.nbytes or (descriptor is None and not verify):
        return 0
    cores = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    length = max(math.ceil(len(data) / cores), _LEAST_PART_BYTES)

    def read_part(first: int) -> int:
        checksum, part = 0, data[first : first + length]
        for at in range(0, len(part), _CHUNK_BYTES):
            chunk, offset = part[at : at + _CHUNK_BYTES], start + first + at
            if descriptor is not None and os.preadv(descriptor, [chunk], offset) < len(chunk):
                raise OSError("it was cut short while it was read")
            checksum = zlib.crc32(chunk, checksum) if verify else 0
        return checksum

    firsts = range(0, len(data), length)
    total, *others = _at_once(read_part, firsts)
    for first, checksum in zip(firsts[1:], others):
        total = joined_crc(total, checksum, min(length, len(data) - first))
    return total
