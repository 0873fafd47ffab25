"""Global, local and shared memory, which check every access."""

import numpy as np

from emulator.parser import SHARED_START

_NEVER, _IN_FLIGHT = -1, 2**15 - 1  # among times
_READ, _WRITTEN = 1, 2  # among uses


class Fault(AssertionError):
    pass


def _rows(offsets, size, length):
    """Which rows of `size` bytes these are, in a memory of `length`."""
    if (offsets & (size - 1)).any():
        raise Fault(f"an access of {size} bytes is not aligned")
    if offsets.min(initial=0) < 0 or offsets.max(initial=-size) + size > length:
        raise Fault("an access is out of bounds")
    return offsets // size


def _in_rows(array, size):
    """Each row is one element, which NumPy moves several times as fast."""
    return array[: len(array) // size * size].view(f"V{size * array.itemsize}")


def _take(array, rows, size):
    return _in_rows(array, size).take(rows).view(array.dtype).reshape(-1, size)


def _fill(array, rows, size, value):
    _in_rows(array, size)[rows] = _in_rows(np.full(size, value, array.dtype), size)


def _store(memory, rows, data):
    size = data.shape[1]
    _in_rows(memory, size)[rows] = _in_rows(data.ravel(), size)
    if (_take(memory, rows, size) != data).any():
        raise Fault("threads store different values at one address")


class GlobalMemory:
    """As one launch sees it. `allocations` are arrays of bytes, by their addresses.

    Nothing orders a launch's blocks. So a byte is either only read, or written once."""

    def __init__(self, allocations, changing):
        self._allocations, self._starts = allocations, np.sort([*allocations])
        self._changing = [*changing]
        self._uses = {start: np.zeros(len(x), np.uint8) for start, x in allocations.items()}

    def written(self):
        return {start for start, uses in self._uses.items() if uses.max(initial=0) == _WRITTEN}

    def is_changing(self, addresses):
        """Whether an earlier kernel writes to the allocation of any of them."""
        starts = self._starts[np.searchsorted(self._starts, addresses, "right") - 1]
        return np.isin(starts, self._changing).any()

    def load(self, addresses, size, ordered=False):
        """An `ordered` access cannot race: it is atomic, or only a prefetch."""
        data = np.empty((len(addresses), size), np.uint8)
        for chosen, memory, uses, rows in self._find(addresses, size):
            data[chosen] = _take(memory, rows, size)
            if not ordered:
                if _take(uses, rows, size).max(initial=0) == _WRITTEN:
                    raise Fault("a race: global memory is read by the launch that writes it")
                _fill(uses, rows, size, _READ)
        return data

    def store(self, addresses, data, ordered=False):
        for chosen, memory, uses, rows in self._find(addresses, size := data.shape[1]):
            if not ordered:
                if _take(uses, rows, size).any() or len(np.unique(rows)) < len(rows):
                    raise Fault("a race: global memory is written by a launch that has used it")
                _fill(uses, rows, size, _WRITTEN)
            _store(memory, rows, data[chosen])

    def _find(self, addresses, size):
        numbers = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        for number in np.flatnonzero(np.bincount(numbers)):
            chosen, memory = numbers == number, self._allocations[start := self._starts[number]]
            rows = _rows(addresses[chosen] - start, size, len(memory))
            yield chosen, memory, self._uses[start], rows


class LocalMemory:
    def __init__(self, threads, size):
        self._size, self._stride = size, -(-size // 16) * 16
        self._bytes = np.full(threads * self._stride, 0xFF, np.uint8)

    def load(self, threads, addresses, size):
        return _take(self._bytes, self._rows(threads, addresses, size), size)

    def store(self, threads, addresses, data):
        _store(self._bytes, self._rows(threads, addresses, data.shape[1]), data)

    def _rows(self, threads, addresses, size):
        return _rows(addresses, size, self._size) + threads * (self._stride // size)


class SharedMemory:
    """All threads run in step, which would hide a race. So each byte keeps the times of its last
    read and write, and a barrier must lie between a write and any other use, even one thread's."""

    def __init__(self, blocks, size):
        """`blocks` has each thread's."""
        self._size, self._stride, self._now = size, -(-size // 16) * 16, 1
        self._blocks, self._bytes = blocks, np.zeros((blocks[-1] + 1) * self._stride, np.uint8)
        self._read, self._written, self._writer = np.full((3, len(self._bytes)), _NEVER, np.int16)
        self._last = {event: np.zeros(len(blocks), np.int16) for event in ("barrier", "fence")}

    def record(self, event, threads):
        self._last[event][threads] = self._now
        self._now += 1

    def load(self, threads, addresses, size, later=None):
        """`later` is given the read to finish, if the tensor cores do it."""
        rows = self._rows(self._blocks[threads], addresses, size)
        written = _take(self._written, rows, size)
        if written.min(initial=0) == _NEVER:
            raise Fault("shared memory is read before anything is written")
        if self._any_since_barrier(threads, written):
            raise Fault("a race: shared memory is read with no wait or barrier since its write")
        if later and (written > self._last["fence"][_take(self._writer, rows, size)]).any():
            raise Fault("wgmma reads shared memory with no proxy fence since its write")
        self._stamp(self._read, rows, size, later)
        return _take(self._bytes, rows, size)

    def store(self, threads, addresses, data, later=None):
        """`later` is given the write to finish, if it is a copy."""
        rows = self._rows(self._blocks[threads], addresses, size := data.shape[1])
        for times in (self._read, self._written):
            if self._any_since_barrier(threads, _take(times, rows, size)):
                raise Fault("a race: shared memory is written with no wait or barrier since a use")
        self._stamp(self._written, rows, size, later)
        writers = threads.astype(np.int16).repeat(size)
        _in_rows(self._writer, size)[rows] = _in_rows(writers, size)
        _store(self._bytes, rows, data)

    def _rows(self, blocks, addresses, size):
        return _rows(addresses - SHARED_START, size, self._size) + blocks * (self._stride // size)

    def _any_since_barrier(self, threads, times):
        last = self._last["barrier"]
        return times.max(initial=0) > last.min() and (times > last[threads, None]).any()

    def _stamp(self, times, rows, size, later):
        _fill(times, rows, size, _IN_FLIGHT if later else self._now)
        if later:
            later(lambda done: _fill(times, rows[done], size, self._now))


class Outstanding:
    """Asynchronous accesses, in the groups that each thread commits."""

    def __init__(self, threads):
        self._committed, self._accesses = np.zeros(threads, int), []

    def by(self, owners):
        """What takes accesses that these threads start."""
        groups, running = self._committed[owners], np.ones(len(owners), bool)
        return lambda finish: self._accesses.append((owners, groups, running, finish))

    def commit(self, active):
        self._committed += active

    def wait(self, active, left):
        for owners, groups, running, finish in self._accesses:
            finish(done := running & active[owners] & (groups < self._committed[owners] - left))
            running &= ~done
        self._accesses = [access for access in self._accesses if access[2].any()]
