"""`ldmatrix`, `mma` and `wgmma`, for 16-bit operands; and `mma` for bytes."""

import numpy as np

from emulator.memory import Fault
from emulator.parser import TYPES

_GROUP = 128  # threads
_SWIZZLED_ROW_BYTES = np.array([0, 128, 64, 32])  # by a descriptor's top two bits


def _squares(lanes, count):
    """From [threads, n count] to [warps, count, 8, 4 n]: a thread has n neighbours of each."""
    warps = len(lanes) // 32
    return (
        lanes.reshape(warps, 8, 4, count, -1).transpose(0, 3, 1, 2, 4).reshape(warps, count, 8, -1)
    )


def _lanes(squares):
    count = squares.shape[1]
    return squares.reshape(-1, count, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 2 * count)


def _matrix(lanes, down=2, across=2):
    """Each warp's rows. Its squares go down and then across."""
    squares = _squares(lanes, down * across).reshape(len(lanes) // 32, across, 8 * down, -1)
    return squares.swapaxes(1, 2).reshape(len(squares), 8 * down, -1)


def _lanes_of_matrix(matrix):
    columns = matrix.reshape(*matrix.shape[:2], -1, 8).swapaxes(1, 2)
    return _lanes(columns.reshape(len(matrix), -1, 8, 8))


def load_matrices(frame, instruction):
    assert {"m8n8", "x4", "shared", "b16"} <= set(instruction.modifiers)
    (targets, place), threads, active = instruction.operands, frame.threads, frame.active
    rows = threads.shared.load(np.flatnonzero(active), frame.address(place)[active], 16)
    squares = frame.spread(rows).view(np.uint16).reshape(-1, 4, 8, 8)
    squares = squares.swapaxes(2, 3) if "trans" in instruction.modifiers else squares
    frame.write_each(targets, np.ascontiguousarray(_lanes(squares)).view(np.uint32))


def multiply_in_warps(frame, instruction):
    (targets, *operands, sums), (wide, *narrow, _) = instruction.operands, instruction.types
    down, deep = len(targets) // 2, len(operands[1])  # in squares, of which Turing's have fewer
    shape = f"m{8 * down}n8k{16 * deep // narrow[0].itemsize}"
    assert instruction.modifiers[2:5] == [shape, "row", "col"]
    left, right = (
        frame.read_each(x, TYPES["b32"]).view(kind).astype(wide)
        for x, kind in zip(operands, narrow)
    )
    right = _squares(right, deep).swapaxes(2, 3).reshape(len(right) // 32, -1, 8)
    product = _lanes_of_matrix(_matrix(left, down, deep) @ right)
    frame.write_each(targets, frame.read_each(sums, wide) + product)


def _described(frame, operand, dtype, side, transposed):
    """The [side, 16] matrix of each active group. Its rows in memory run along the 16, or if it is
    transposed along the side."""
    threads, owners = frame.threads, np.flatnonzero(frame.active)[::_GROUP]
    descriptors = frame.read_each([operand], TYPES["s64"])[frame.active].reshape(-1, _GROUP, 1)
    if (descriptors != (descriptor := descriptors[:, :1])).any():
        raise Fault("the threads of a group give different descriptors")
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    width = _SWIZZLED_ROW_BYTES[descriptor >> 62 & 3]
    assert width.all() and not (descriptor >> 49 & 7).any()
    rows, length = (16, side) if transposed else (side, 16)
    row, byte = np.arange(rows)[:, None], np.arange(0, 2 * length, 16)
    places = start + row // 8 * stride + row % 8 * width + byte // width * leading + byte % width
    places ^= (places >> 7) % (width // 16) << 4
    owners = owners.repeat(places[0].size)
    data = threads.shared.load(owners, places.ravel(), 16, threads.products.by(owners))
    matrices = data.view(dtype).astype(np.float32).reshape(-1, rows, length)
    return matrices.swapaxes(1, 2) if transposed else matrices


def _start_product(frame, instruction):
    (registers, left, right, *flags), (wide, narrow, _) = instruction.operands, instruction.types
    assert instruction.modifiers[3] == f"m64n{2 * len(registers)}k16"
    assert flags[1:3] == ["1", "1"]
    owners, held = np.flatnonzero(frame.active), left if isinstance(left, list) else []
    if held:
        words = frame.read_each(held, TYPES["b32"])[owners]
        left = _matrix(words.view(narrow).astype(np.float32)).reshape(-1, 64, 16)
    else:
        left = _described(frame, left, narrow, 64, flags[3] == "1")
    right = _described(frame, right, narrow, 2 * len(registers), flags[-1] == "1")
    # Products into the same registers follow each other in order.
    earlier = {x: frame.busy.pop(x, 0) for x in registers + held}
    sums = frame.read_each(registers, wide)
    sums[frame.active & ~frame.read(flags[0], TYPES["pred"])] = 0
    product = (left @ right.swapaxes(1, 2)).reshape(-1, 16, 2 * len(registers))
    sums[frame.active] += _lanes_of_matrix(product)
    frame.write_each(registers, sums)
    frame.busy |= {x: frame.active.astype(int) + count for x, count in earlier.items()}

    def finish(done):
        for register in earlier if done.any() else ():
            frame.busy[register][owners[done]] -= 1

    frame.threads.products.by(owners)(finish)


def multiply_in_groups(frame, instruction):
    products = frame.threads.products
    match instruction.modifiers[0]:
        case "mma_async":
            _start_product(frame, instruction)
        case "commit_group":
            products.commit(frame.active)
        case "wait_group":
            products.wait(frame.active, int(instruction.operands[0]))


INSTRUCTIONS = {"ldmatrix": load_matrices, "mma": multiply_in_warps, "wgmma": multiply_in_groups}
