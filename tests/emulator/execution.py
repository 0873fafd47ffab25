"""Runs many blocks at once. Of threads that have parted, the earliest go first, so they meet."""

import numpy as np

from emulator import arithmetic, tensor_cores, transfers
from emulator.memory import Fault, GlobalMemory
from emulator.parser import TYPES
from emulator.threads import Frame, Threads

INSTRUCTIONS = arithmetic.INSTRUCTIONS | transfers.INSTRUCTIONS | tensor_cores.INSTRUCTIONS
_TOGETHER = {"shfl": 32, "ldmatrix": 32, "mma": 32, "wgmma": 128}  # threads that must all take part
_THREADS_AT_ONCE = 8192


def launch(functions, name, blocks, per_block, shared_bytes, words, allocations, early=None):
    """It gives the allocations that it wrote. With `early`, the kernels before this one are still
    writing those allocations until this one waits for them."""
    kernel, step = functions[name], _THREADS_AT_ONCE // per_block
    if per_block > kernel.most_threads or len(words) != len(kernel.parameters):
        raise Fault(f"{name} is not made for this launch")
    parameters = {x: {"0": np.array([word], np.int64)} for x, word in zip(kernel.parameters, words)}
    memory = GlobalMemory(allocations | kernel.tables, early or ())
    for first in range(0, blocks, step):
        threads = Threads(range(blocks)[first : first + step], per_block, shared_bytes, memory)
        threads.early[:] = early is not None
        with np.errstate(all="ignore"):
            _run(functions, Frame(threads, kernel, parameters))
        if threads.early.any():
            raise Fault("a thread ends without a wait for the kernel before")
    return memory.written()


def _run(functions, frame):
    body, waiting = frame.function.body, {0: frame.active}
    while waiting:
        at = next((x for x in sorted(waiting) if _can_run(body[x], waiting[x], frame)), None)
        if at is None:
            waiting = _after_meeting(functions, frame, waiting)
            continue
        instruction, here = body[at], waiting.pop(at)
        frame.active = _guarded(frame, instruction.guard, here)
        if instruction.name in ("bra", "ret"):
            here = here & ~frame.active
            if instruction.name == "bra":
                _join(waiting, frame.function.labels[instruction.operands[0]], frame.active)
        elif frame.active.any():
            _execute(functions, frame, instruction)
        _join(waiting, at + 1, here)


def _after_meeting(functions, frame, waiting):
    """Unlike `bar`, `barrier` lets a block's threads meet from different places."""
    body, per_block = frame.function.body, frame.threads.per_block
    places = [at for at in waiting if body[at].name == "barrier" and not body[at].guard]
    arrived = sum((waiting[at] for at in places), np.zeros(frame.threads.count, bool))
    frame.active = arrived.reshape(-1, per_block).all(1).repeat(per_block)
    if not frame.active.any():
        raise Fault(f"only some of the threads reach {body[min(waiting)].text}")
    _execute(functions, frame, body[places[0]])
    moved = {}
    for at, here in waiting.items():
        _join(moved, at, here & ~frame.active)
        _join(moved, at + 1, here & frame.active)
    return moved


def _can_run(instruction, here, frame):
    if instruction.name == "barrier":
        return False
    size = frame.threads.per_block if instruction.name == "bar" else _TOGETHER.get(instruction.name)
    return not size or (here.reshape(-1, size) == here[::size, None]).all()


def _guarded(frame, guard, here):
    if guard is None:
        return here
    return here & (frame.read(guard.lstrip("!"), TYPES["pred"]) != guard.startswith("!"))


def _join(waiting, at, threads):
    if threads.any():
        waiting[at] = waiting[at] | threads if at in waiting else threads


def _execute(functions, frame, instruction):
    try:
        if instruction.name == "call":
            _call(functions, frame, *instruction.operands)
        else:
            INSTRUCTIONS["cc" if "cc" in instruction.modifiers else instruction.name](
                frame, instruction
            )
    except Exception as error:
        error.add_note(f"in {instruction.text}")
        raise


def _call(functions, frame, results, name, arguments):
    function = functions[name]
    given = {inner: frame.parameters[outer] for inner, outer in zip(function.parameters, arguments)}
    given |= {inner: {} for inner in function.results}
    callee = Frame(frame.threads, function, given)
    callee.active = frame.active
    _run(functions, callee)
    frame.parameters.update(zip(results, map(given.get, function.results)))
