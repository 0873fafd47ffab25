"""Instructions that move data between registers, memories and threads, and that order the moves."""

import numpy as np

from emulator.memory import Fault
from emulator.parser import TYPES
from emulator.threads import reinterpreted


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _global(frame, reading=None):
    """`reading` has the addresses, if the access is a read."""
    memory, early = frame.threads.memory, (frame.threads.early & frame.active).any()
    if early and (reading is None or memory.is_changing(reading)):
        raise Fault("global memory is used before the wait for the kernel before")
    return memory


def load(frame, instruction):
    (targets, place), (dtype,) = instruction.operands, instruction.types
    if "param" in instruction.modifiers:
        name, offset = [*place, "0"][:2]
        frame.write(targets, reinterpreted(frame.parameters[name][offset], dtype))
        return
    threads, active = frame.threads, frame.active
    addresses, size = frame.address(place)[active], len(_listed(targets)) * dtype.itemsize
    if "shared" in instruction.modifiers:
        data = threads.shared.load(np.flatnonzero(active), addresses, size)
    elif "local" in instruction.modifiers:
        data = frame.local.load(np.flatnonzero(active), addresses, size)
    else:
        data = _global(frame, addresses).load(addresses, size)
    frame.write_each(_listed(targets), frame.spread(data.view(dtype)))


def store(frame, instruction):
    (place, sources), threads, active = instruction.operands, frame.threads, frame.active
    values = frame.read_each(_listed(sources), *instruction.types)
    if "param" in instruction.modifiers:
        name, offset = [*place, "0"][:2]
        fields = frame.parameters.setdefault(name, {})
        fields[offset] = np.where(active, values[:, 0], fields.get(offset, 0))
        return
    addresses, data = frame.address(place)[active], values[active].view(np.uint8)
    if "shared" in instruction.modifiers:
        threads.shared.store(np.flatnonzero(active), addresses, data)
    elif "local" in instruction.modifiers:
        frame.local.store(np.flatnonzero(active), addresses, data)
    else:
        _global(frame).store(addresses, data)


def compare_and_swap(frame, instruction):
    assert instruction.modifiers == ["global", "cas", "b64"]
    (target, place, *operands), memory = instruction.operands, _global(frame)
    addresses, values = frame.address(place), frame.read_each(operands, TYPES["b64"])
    found = np.zeros(frame.threads.count, np.uint64)
    for thread in np.flatnonzero(frame.active):
        address = addresses[thread, None]
        found[thread] = memory.load(address, 8, ordered=True).view(np.uint64).item()
        if found[thread] == values[thread, 0]:
            memory.store(address, values[thread, None, 1:].view(np.uint8), ordered=True)
    frame.write(target, found)


def copy(frame, instruction):
    threads, operands = frame.threads, instruction.operands
    match instruction.modifiers:
        case ["async", "commit_group"]:
            threads.copies.commit(frame.active)
        case ["async", "wait_group"]:
            threads.copies.wait(frame.active, int(operands[0]))
        case ["async", "cg", "shared", "global"]:
            owners = np.flatnonzero(frame.active)
            target, source = (frame.address(place)[owners] for place in operands[:2])
            sizes = frame.read_each(operands[2:], TYPES["u32"])[owners]
            assert np.isin(sizes, (0, 16)).all()
            data, real = np.zeros((len(owners), 16), np.uint8), sizes[:, -1] > 0
            data[real] = _global(frame, source[real]).load(source[real], 16)
            threads.shared.store(owners, target, data, threads.copies.by(owners))
        case ["async", "bulk", "prefetch", "L2", "global"]:
            starts = frame.address(operands[0])[frame.active]
            sizes = frame.read_each(operands[1:], TYPES["u32"])[frame.active, 0]
            threads.memory.load(np.concatenate([starts, starts + sizes - 16]), 16, ordered=True)
        case _:
            raise NotImplementedError(instruction.text)


def shuffle(frame, instruction):
    (target, *operands), number = instruction.operands, np.arange(frame.threads.count)
    values, lanes, clamps, members = frame.read_each(operands, TYPES["s32"]).T
    assert (clamps[frame.active] == 31).all() and (members[frame.active] == -1).all()
    sources = {"bfly": number ^ lanes & 31, "idx": number & ~31 | lanes & 31}
    frame.write(target.partition("|")[0], values[sources[instruction.modifiers[1]]])


def barrier(frame, instruction):
    assert instruction.text in ("bar.sync 0", "barrier.sync 0")
    frame.threads.shared.record("barrier", frame.active)


def fence(frame, instruction):
    assert instruction.modifiers == ["proxy", "async", "shared::cta"]
    frame.threads.shared.record("fence", frame.active)


def follow(frame, instruction):
    if instruction.modifiers == ["wait"]:
        frame.threads.early &= ~frame.active


INSTRUCTIONS = {
    "ld": load,
    "st": store,
    "atom": compare_and_swap,
    "cp": copy,
    "shfl": shuffle,
    "bar": barrier,
    "barrier": barrier,
    "fence": fence,
    "griddepcontrol": follow,
}
