"""One variant's kernels and weights on a card, replayed as CUDA graphs."""

import contextlib
import ctypes
import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.errors import ArtifactError, DeviceError, InputError, check_message
from nncomp.runtime.formulas import bounds
from nncomp.runtime.gpu.compatibility import choose_variant, is_native, needs
from nncomp.runtime.gpu.driver import Card, KernelNode
from nncomp.runtime.gpu.memory import Allocation, DeviceArray
from nncomp.runtime.gpu.sizes import Sizes
from nncomp.runtime.memory import round_up

_MOST_GRAPHS = 32
_MAX_DYNAMIC_SHARED_BYTES = 8  # a function's attribute
_SMALL_SHARED_BYTES = 4096  # a kernel that needs no more has no tiles, and its blocks are light
_SLOT_ALIGNMENT = 256
_SMALL_ARENA_BYTES = 2 << 20
_KEEP_SECONDS = 2.0  # an arena of which no call has needed half for so long is given back
# A CUgraphEdgeData: from the programmatic port, to the whole kernel, of the programmatic type.
_EARLY_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
_EVENT_WITHOUT_TIME = 2
Keys = Mapping[str, Any]
# Each with the bytes of arena that it needs, the least recently used first.
Graphs = dict[tuple[Any, ...], tuple[int, int]]


class Call(NamedTuple):
    function: Keys  # the variant, with one function's own keys in it
    sizes: Sizes
    addresses: Sequence[int]  # of the inputs, the outputs, and the states' buffers
    uploads: Sequence[tuple[int, np.ndarray]]  # small arrays, and where on the card they go first


def _release(card: Card, handles: list[tuple[str, int]], graphs: Graphs, last: int) -> None:
    card.release("cuEventSynchronize", last)
    for name, handle in [
        *(("cuGraphExecDestroy", graph) for graph, _ in graphs.values()),
        *handles,
    ]:
        card.release(name, handle)


class GpuExecutable:
    """It has one arena, so its caller holds `lock`, and its calls run in order on any streams."""

    def __init__(self, archive: Archive, card: Card, *, mapped: bool, verify: bool) -> None:
        self.card, self.variant = card, choose_variant(archive.manifest, card)
        self._handles: list[tuple[str, int]] = []
        self._graphs: Graphs = {}
        self.lock = threading.Lock()
        with card.current():
            self._last = card.get("cuEventCreate", _EVENT_WITHOUT_TIME)  # of calls that do not wait
        self._handles.append(("cuEventDestroy_v2", self._last))
        self._is_pending = False
        owned = self._handles, self._graphs, self._last
        weakref.finalize(self, _release, card, *owned).atexit = False
        weights = archive.weights(self.variant["weights"], mapped=mapped, verify=verify)
        self.weights = DeviceArray.empty(card, weights.shape, weights.dtype).fill(weights)
        self._arena: Allocation | None = None
        self._needed_at = 0.0
        with card.current():
            # In the host's memory, which the card reaches too, so that a run ends with no copy.
            self._errors = (ctypes.c_int64 * 5).from_address(card.get("cuMemAllocHost_v2", 40))
            self._handles.append(("cuMemFreeHost", ctypes.addressof(self._errors)))
            self._errors[:] = [0] * 5
            self._stream = card.get("cuStreamCreate", 0)  # so it waits for the default stream
            self._handles.append(("cuStreamDestroy_v2", self._stream))
            self._functions = {
                name: self._load(archive, name) for name in self.variant["functions"]
            }

    def _load(self, archive: Archive, name: str) -> int:
        entry, card = self.variant["functions"][name], self.card
        native = is_native(self.variant["target"], card.capability)
        image = archive.read(entry["cubin" if native else "ptx"])
        try:
            module = card.get("cuModuleLoadData", image)
        except DeviceError as error:
            advice = f"update the driver, or compile again: {needs(card)}"
            raise ArtifactError(f"the driver refuses its code ({error}); {advice}") from error
        self._handles.append(("cuModuleUnload", module))
        function = card.get("cuModuleGetFunction", module, name.encode())
        card.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, self._shared(entry, 1))
        return function

    def _shared(self, entry: Mapping[str, Any], blocks: int) -> int:
        """Bytes for each block. A launch that starts early would crowd onto the multiprocessors
        that are idle then. So its blocks ask for so much that each holds only its even share."""
        needed: int = entry["shared_bytes"]
        if needed <= _SMALL_SHARED_BYTES or not self.variant.get("takes_turns"):
            return needed
        share = math.ceil(blocks / self.card.multiprocessors)
        return max(needed, self.card.shared_bytes // (share + 1))

    def run(self, call: Call, stream: int | None = None) -> None:
        """It returns when the card is done; on a `stream` at once, and it reports nothing."""
        key = (id(call.function), call.sizes.ranges, *call.addresses)
        with self.card.current():
            entry = self._graphs.pop(key, None) or self._record(call)
            graph, needed = self._graphs[key] = entry
            if len(self._graphs) > _MOST_GRAPHS:
                self.card.call("cuGraphExecDestroy", self._graphs.pop(next(iter(self._graphs)))[0])
            if stream is None:
                self._complete(call, graph)
            else:
                self._start(call, graph, stream)
            if self._arena and self._arena.size < 2 * needed + _SMALL_ARENA_BYTES:
                self._needed_at = time.monotonic()
            elif time.monotonic() > self._needed_at + _KEEP_SECONDS:
                self._drop_arena()

    def time_steps(self, call: Call) -> np.ndarray:
        """Seconds from the start of one run to the start of each step, and to the end."""
        card, count = self.card, len(call.function["steps"]) + 1
        with card.current(), contextlib.ExitStack() as cleanup:
            events = [card.get("cuEventCreate", 0) for _ in range(count)]
            for event in events:
                cleanup.callback(card.call, "cuEventDestroy_v2", event)
            graph, _ = self._record(call, events=events)
            cleanup.callback(card.call, "cuGraphExecDestroy", graph)
            self._complete(call, graph)
            spans = (
                card.get("cuEventElapsedTime", events[0], x, kind=ctypes.c_float) for x in events
            )
            return np.fromiter(spans, float) / 1e3

    def settle(self) -> None:
        """Wait for the calls that did not."""
        if self._is_pending:
            self.card.do("cuEventSynchronize", self._last)

    def _launch(self, call: Call, graph: int, stream: int) -> None:
        if self._is_pending:
            self.card.call("cuStreamWaitEvent", stream, self._last, 0)
        for address, data in call.uploads:  # the driver has read them when it returns
            self.card.call("cuMemcpyHtoDAsync_v2", address, data.ctypes.data, data.nbytes, stream)
        self.card.call("cuGraphLaunch", graph, stream)

    def _start(self, call: Call, graph: int, stream: int) -> None:
        self._launch(call, graph, stream)
        self.card.call("cuEventRecord", self._last, stream)
        self._is_pending = True

    def _complete(self, call: Call, graph: int) -> None:
        self._launch(call, graph, self._stream)
        try:
            self.card.call("cuStreamSynchronize", self._stream)
            self._is_pending = False
            if self._errors[0]:
                number, *values = self._errors
                raise InputError(check_message(self.variant["checks"][number - 1], values))
        except (InputError, KeyboardInterrupt):
            self._undo(call)
            self._errors[:] = [0] * 5
            raise

    def _undo(self, call: Call) -> None:
        """Kernels go on after a check has failed, so all have overwritten their part of a state."""
        if call.function.get("undoing"):
            graph, _ = self._record(call, "undoing")
            self.card.call("cuGraphLaunch", graph, self._stream)
            self.card.call("cuGraphExecDestroy", graph)  # the driver lets it finish
        self.card.call("cuStreamSynchronize", self._stream)

    def _drop_arena(self) -> None:
        self.settle()
        while self._graphs:  # they point into it
            self.card.call("cuGraphExecDestroy", self._graphs.popitem()[1][0])
        self._arena = None

    def _place_slots(self, call: Call) -> tuple[list[int], int]:
        """Their addresses, and the bytes of them all."""
        lengths = (bounds(slot, call.sizes.ranges)[1] for slot in call.function["slots"])
        padded = (round_up(length, _SLOT_ALIGNMENT) for length in lengths)
        *offsets, total = itertools.accumulate(padded, initial=0)
        if self._arena is None or self._arena.size < total:
            self._drop_arena()
            self._arena = Allocation(self.card, total)
        return [self._arena.address + offset for offset in offsets], total

    def _nodes(
        self, call: Call, listed: str, slots: Sequence[int], events: Sequence[int]
    ) -> Iterator[tuple[str, Any]]:
        spaces, sizes = {"tensor": call.addresses, "slot": slots}, call.sizes.symbols
        if self.variant.get("sizes_in_memory"):
            sizes = tuple(call.uploads[0][0] + 8 * number for number in range(len(sizes)))
        for step, launch in enumerate(call.function[listed]):
            if events:
                yield "cuGraphAddEventRecordNode", events[step]
            if (blocks := bounds(launch["blocks"], call.sizes.ranges)[1]) > 0:
                pointers = (
                    self.weights.address + at if space == "weight" else spaces[space][at]
                    for space, at in launch["buffers"]
                )
                record = ctypes.addressof(self._errors), launch["first_check"]
                words = np.array([*record, *sizes, *pointers], np.uint64)
                places = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
                entry = self.variant["functions"][launch["function"]]
                node = KernelNode(
                    self._functions[launch["function"]],
                    (blocks, 1, 1),
                    (entry["threads"], 1, 1),
                    self._shared(entry, blocks),
                    places.ctypes.data,
                )
                yield "cuGraphAddKernelNode", ctypes.byref(node)  # the driver copies the values
        if events:
            yield "cuGraphAddEventRecordNode", events[-1]

    def _record(
        self, call: Call, listed: str = "launches", events: Sequence[int] = ()
    ) -> tuple[int, int]:
        """A chain of nodes, built directly: capturing a stream would disturb other threads."""
        edge = _EARLY_EDGE if self.variant.get("takes_turns") and not events else None
        slots, needed = self._place_slots(call)
        graph = self.card.get("cuGraphCreate", 0)
        try:
            nodes = [
                ctypes.byref(ctypes.c_void_p(self.card.get(add, graph, None, 0, node)))
                for add, node in self._nodes(call, listed, slots, events)
            ]
            for earlier, later in itertools.pairwise(nodes):
                self.card.call("cuGraphAddDependencies_v2", graph, earlier, later, edge, 1)
            return self.card.get("cuGraphInstantiateWithFlags", graph, 0), needed
        finally:
            self.card.call("cuGraphDestroy", graph)
