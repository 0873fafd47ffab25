"""A stand-in for libcuda, which runs source in the simulator and PTX in the emulator. It is called
through ctypes. It checks contexts, handles and bounds, and keeps count of what is alive."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import json
import threading

import emulator
import numpy as np
import simulator

from nncomp.codegen.cuda import machine
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.driver import PROTOTYPES, KernelNode

_NEED_NO_CONTEXT = ("cuInit", "cuGetErrorString", "cuDevice", "cuCtxPush")
_ERROR_TEXT = ctypes.c_char_p(b"a fault in the simulated card")


@contextlib.contextmanager
def installed(patch, emulated, capability=(8, 0)):
    """As cuda:0, for what is compiled meanwhile. Its attributes may change until its first use.
    `patch` is the test's own, so that what the test patches on top is undone first."""
    fake = FakeDriver(capability=capability)
    compiler = functools.partial(_to_ptx, machine.compile_function) if emulated else _to_source
    patch.setattr(driver, "_open_library", lambda: fake)
    patch.setattr(driver, "driver", functools.cache(driver.Driver))
    patch.setattr(driver, "card", functools.cache(driver.card.__wrapped__))
    patch.setattr(machine, "compile_function", compiler)
    try:
        yield fake
    finally:
        if fake.faults:
            raise fake.faults[0]


def _to_source(source, name, parameters, phase, target):
    """In place of the real compiler: the "machine code" is the source."""
    text = json.dumps({"source": source, "types": list(parameters.values())})
    return machine.Compiled(text, text.encode(), "")


def _to_ptx(compile_function, *arguments):
    compiled = compile_function(*arguments)
    return dataclasses.replace(compiled, cubin=compiled.ptx.encode())


class _Simulated:
    def __init__(self, image, name):
        self._name, (self._source, self._types) = name, json.loads(image).values()
        self.parameter_count = len(self._types)

    def launch(self, sizes, words, card, early):
        assert early is None or "follow_launch()" in self._source, "it would not wait"
        arguments = [
            card.bytes_at(word).view(kind[:-1]) if "*" in kind else word
            for word, kind in zip(words, self._types)
        ]
        simulator.launch(self._source, self._name, *sizes, arguments)
        return set()


class _Emulated:
    def __init__(self, image, name):
        self._name, self._functions = name, emulator.parse(image.decode())
        self.parameter_count = len(self._functions[name].parameters)

    def launch(self, sizes, words, card, early):
        return emulator.launch(self._functions, self._name, *sizes, words, card.memory, early)


def _put(address, value, kind=ctypes.c_void_p):
    kind.from_address(address).value = value


class FakeDriver:
    def __init__(self, devices=1, capability=(8, 0), capacity=1 << 32):
        self.devices, self.capability, self.capacity = devices, capability, capacity
        self.memory, self.objects, self.calls, self.faults = {}, {}, [], []
        self.launches = []  # the blocks, threads and shared bytes of each
        self._streams = {1: []}  # the work that each has yet to do
        self._written = set()  # allocations, by the kernels of one graph so far
        self._handles, self._thread = itertools.count(100), threading.local()
        for name, arguments in PROTOTYPES.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(self._entry(name)))

    def _entry(self, name):
        method = getattr(self, f"_{name.removeprefix('cu').removesuffix('_v2')}")

        def enter(*arguments):
            self.calls.append(name)
            try:
                assert name.startswith(_NEED_NO_CONTEXT) or self._thread.contexts, "no context"
                return method(*arguments) or 0
            except Exception as error:
                self.faults.append(error)
                return 999

        return enter

    def _create(self, result, thing=None):
        self.objects[handle := next(self._handles)] = thing
        _put(result, handle)

    def _destroy(self, handle):
        del self.objects[handle]

    def bytes_at(self, address, count=None):
        start = max(start for start in list(self.memory) if start <= address)
        rest = self.memory[start][address - start :]
        assert len(rest) >= (count or 1), "outside every allocation"
        return rest[:count]

    _StreamDestroy = _ModuleUnload = _GraphDestroy = _GraphExecDestroy = _EventDestroy = _destroy

    def _Init(self, flags):
        return 0 if self.devices else 100

    def _GetErrorString(self, status, result):
        _put(result, ctypes.cast(_ERROR_TEXT, ctypes.c_void_p).value)

    def _DeviceGetCount(self, result):
        _put(result, self.devices, ctypes.c_int)

    def _DeviceGet(self, result, index):
        _put(result, index, ctypes.c_int)

    def _shared_bytes(self):
        """The most for one block."""
        return (227 if self.capability in [(9, 0), (10, 0)] else 99) << 10

    def _DeviceGetAttribute(self, result, attribute, device):
        major, minor = self.capability
        _put(
            result,
            {75: major, 76: minor, 16: 132, 81: self._shared_bytes() + 1024}[attribute],
            ctypes.c_int,
        )

    def _DevicePrimaryCtxRetain(self, result, device):
        _put(result, 10 + device)

    def _CtxPushCurrent(self, context):
        vars(self._thread).setdefault("contexts", []).append(context)

    def _CtxPopCurrent(self, result):
        _put(result, self._thread.contexts.pop())

    def _CtxSynchronize(self):
        for stream in [*self._streams]:
            self._StreamSynchronize(stream)

    def _MemAlloc(self, result, size):
        if size + sum(map(len, list(self.memory.values()))) > self.capacity:
            return 2
        space = np.full(size + 256, 0xFF, np.uint8)
        block = space[-space.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        return _put(result, block.ctypes.data)

    def _MemFree(self, address):
        del self.memory[address]

    def _MemcpyHtoD(self, target, source, count):
        ctypes.memmove(self.bytes_at(target, count).ctypes.data, source, count)

    def _MemcpyDtoH(self, target, source, count):
        ctypes.memmove(target, self.bytes_at(source, count).ctypes.data, count)

    def _MemcpyDtoD(self, target, source, count):
        self.bytes_at(target, count)[:] = self.bytes_at(source, count)

    _MemAllocHost, _MemFreeHost = _MemAlloc, _MemFree

    def _MemsetD8(self, target, byte, count):
        self.bytes_at(target, count)[:] = byte

    def _MemcpyHtoDAsync(self, target, source, count, stream):
        data = ctypes.string_at(source, count)
        self._streams[stream].append(lambda: self._MemcpyHtoD(target, data, count))

    def new_stream(self):
        """As another library's."""
        self._streams[handle := next(self._handles)] = []
        return handle

    def _StreamCreate(self, result, flags):
        self.objects[handle := self.new_stream()] = None
        _put(result, handle)

    def _StreamSynchronize(self, stream, until=None):
        """Work happens only now, so a missing wait shows as a wrong result."""
        queue = self._streams[stream]
        while queue and (until is None or until in queue):
            queue.pop(0)()

    def _EventRecord(self, event, stream):
        self._streams[stream].append(mark := lambda: None)
        self.objects[event] = functools.partial(self._StreamSynchronize, stream, mark)

    def _EventSynchronize(self, event):
        if self.objects[event]:
            self.objects[event]()

    def _StreamWaitEvent(self, stream, event, flags):
        self._streams[stream].append(self.objects[event])

    def _ModuleLoadData(self, result, image):
        self._create(result, image)

    def _ModuleGetFunction(self, result, module, name):
        kind = _Simulated if self.objects[module].startswith(b"{") else _Emulated
        self.objects[module] = function = kind(self.objects[module], name.decode())
        function.shared_limit = 48 << 10
        _put(result, module)

    def _FuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        assert value <= self._shared_bytes()
        self.objects[function].shared_limit = value

    def _GraphCreate(self, result, flags):
        self._create(result, [])

    def _add_node(self, result, graph, work):
        self.objects[graph].append(work)
        _put(result, len(self.objects[graph]))

    def _GraphAddDependencies(self, graph, earlier, later, edge, count):
        first, second = (ctypes.c_void_p.from_address(x).value for x in (earlier, later))
        assert (second, count) == (first + 1, 1)
        work = self.objects[graph][second - 1]
        work.follows, work.early = True, bool(edge)

    def _GraphAddKernelNode(self, result, graph, earlier, count, address):
        node = KernelNode.from_address(address)
        function = self.objects[node.function]
        sizes = node.grid[0], node.block[0], node.shared_bytes
        assert node.grid[0] > 0
        assert node.shared_bytes <= function.shared_limit
        places = (ctypes.c_void_p * function.parameter_count).from_address(node.parameters)
        words = [np.int64(ctypes.c_int64.from_address(place).value) for place in places]

        def work():
            self.launches.append(sizes)
            self._written |= function.launch(
                sizes, words, self, self._written if work.early else None
            )

        work.early = False
        self._add_node(result, graph, work)

    def _GraphAddEventRecordNode(self, result, graph, earlier, count, event):
        now = len(self.objects[graph])
        self._add_node(result, graph, lambda: self.objects.update({event: now}))

    def _GraphInstantiateWithFlags(self, result, graph, flags):
        assert all(work.follows for work in self.objects[graph][1:])
        self._create(result, list(self.objects[graph]))

    def _GraphLaunch(self, graph, stream):
        self._streams[stream] += [self._written.clear, *self.objects[graph]]

    def _EventCreate(self, result, flags):
        self._create(result)

    def _EventElapsedTime(self, result, first, second):
        _put(result, self.objects[second] - self.objects[first], ctypes.c_float)
