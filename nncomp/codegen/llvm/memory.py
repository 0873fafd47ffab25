"""Emits loads and stores: contiguous, strided or scattered, with or without a mask."""

from llvmlite import ir

from nncomp.codegen.llvm.abi import (
    BIT,
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    call,
    lanes_of,
    opaque,
    shuffle,
    splat,
)
from nncomp.codegen.llvm.arithmetic import convert, memory_type
from nncomp.codegen.llvm.indices import Indices
from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.expressions import is_contiguous, lane, short_stride
from nncomp.ir.target import Target
from nncomp.ir.types import bits, computed_as

_ZERO_BYTES = 512  # the widest vector
_BYTES_AHEAD = 2048


def any_lane(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return (
        mask
        if lanes_of(mask) == 1
        else call(builder, "llvm.vector.reduce.or", BIT, [mask], mask.type)
    )


def load(
    indices: Indices, base: ir.Value, dtype: str, offset: Dim, mask: ir.Value | None, target: Target
) -> ir.Value:
    builder, lanes, size = indices.builder, dims.lanes(offset), bits(dtype) // 8
    element, kind = memory_type(dtype), memory_type(dtype, lanes)
    if stride := short_stride(offset):
        return _load_spaced(indices, base, dtype, offset, stride, mask, target)
    if lanes == 1 or is_contiguous(offset):
        pointer = indices.address(base, element, offset - lane(lanes))
        if mask is not None and lanes_of(mask) == lanes > 1:
            if size >= 4 and target.vector_bits == 256 < lanes * bits(dtype):
                # LLVM 22 splits this into AVX loads. If it can then work out the mask of one, it
                # may load the wrong lanes, or abort. So it must know nothing of the mask.
                mask = builder.xor(mask, splat(builder, indices.hidden_false(), lanes))
            # On Zen 5, masked loads that leave the caches can be six times as slow without this.
            prefetch(indices, base, dtype, offset - lane(lanes) + _BYTES_AHEAD // size)
            arguments = [pointer, INT32(size), mask, kind(None)]
            value = call(builder, "llvm.masked.load", kind, arguments, kind, POINTER)
        else:
            if mask is not None:  # cheaper than a branch
                pointer = builder.select(any_lane(builder, mask), pointer, _zeros(builder.module))
            value = builder.load(pointer, typ=kind, align=size)
    elif mask is None and (offsets := _lane_offsets(offset)):
        value = kind(ir.Undefined)
        for number, each in enumerate(offsets):
            loaded = builder.load(indices.address(base, element, each), typ=element, align=size)
            value = builder.insert_element(value, loaded, INT32(number))
    else:
        pointers = _pointers(indices, base, offset * size, lanes)
        arguments = [pointers, INT32(size), splat(builder, mask or BIT(1), lanes), kind(None)]
        value = call(builder, "llvm.masked.gather", kind, arguments, kind, pointers.type)
    return convert(builder, value, "uint8" if dtype == "bool" else dtype, computed_as(dtype))


def _load_spaced(
    indices: Indices,
    base: ir.Value,
    dtype: str,
    offset: Dim,
    stride: int,
    mask: ir.Value | None,
    target: Target,
) -> ir.Value:
    """Picks lanes out of whole vectors. The last two overlap, so that none reads past the end."""
    builder, lanes = indices.builder, dims.lanes(offset)
    first, places = offset - stride * lane(lanes), range(0, stride * lanes, stride)
    value, last = None, max(places) + 1 - lanes
    for start in (*range(min(places), last, lanes), last):
        window, wanted = range(start, start + lanes), mask
        if mask is not None and lanes_of(mask) > 1:
            owners = [places.index(at) if at in places else lanes for at in window]
            wanted = shuffle(builder, mask, mask.type(None), owners)
        part = load(indices, base, dtype, first + start + lane(lanes), wanted, target)
        picks = [lanes + at - start if at in window else n for n, at in enumerate(places)]
        value = shuffle(builder, value or part, part, picks)
    return value


def store(
    indices: Indices,
    base: ir.Value,
    dtype: str,
    offset: Dim,
    value: ir.Value,
    mask: ir.Value | None,
) -> None:
    if mask is not None and lanes_of(mask) == 1:
        with indices.when(mask):
            return store(indices, base, dtype, offset, value, None)
    builder, size, element = indices.builder, bits(dtype) // 8, memory_type(dtype)
    lanes = max(dims.lanes(offset), lanes_of(mask or value))
    value = convert(builder, value, computed_as(dtype), "uint8" if dtype == "bool" else dtype)
    value = splat(builder, value, lanes)
    if dims.lanes(offset) == lanes and is_contiguous(offset):
        pointer = indices.address(base, element, offset - lane(lanes))
        if mask is None:
            builder.store(value, pointer, align=size)
        else:
            call(
                builder,
                "llvm.masked.store",
                VOID,
                [value, pointer, INT32(size), mask],
                value.type,
                POINTER,
            )
    elif mask is None and (offsets := _lane_offsets(offset)):
        for number, each in enumerate(offsets):
            pointer = indices.address(base, element, each)
            builder.store(builder.extract_element(value, INT32(number)), pointer, align=size)
    else:
        pointers = _pointers(indices, base, offset * size, lanes)
        arguments = [value, pointers, INT32(size), splat(builder, mask or BIT(1), lanes)]
        call(builder, "llvm.masked.scatter", VOID, arguments, value.type, pointers.type)
    return None


def prefetch(
    indices: Indices, base: ir.Value, dtype: str, offset: Dim, to_write: bool = False
) -> None:
    pointer = indices.address(base, memory_type(dtype), offset)
    access, second_level, data = INT32(int(to_write)), INT32(2), INT32(1)
    call(indices.builder, "llvm.prefetch", VOID, [pointer, access, second_level, data], POINTER)


def _lane_offsets(offset: Dim) -> list[Dim]:
    """Each lane's own offset, if they differ only by the lane number."""
    lanes = dims.lanes(offset)
    varying = [symbol for symbol in dims.symbols(offset) if symbol.lanes > 1]
    if [dims.of(symbol) for symbol in varying] != [lane(lanes)]:
        return []
    return [dims.substitute(offset, {varying[0]: number}) for number in range(lanes)]


def _pointers(indices: Indices, base: ir.Value, byte_offset: Dim, lanes: int) -> ir.Value:
    builder, offsets = indices.builder, indices.value(byte_offset)
    start = splat(builder, builder.ptrtoint(base, INT64), lanes)
    return builder.inttoptr(
        builder.add(start, splat(builder, offsets, lanes)), ir.VectorType(POINTER, lanes)
    )


def _zeros(module: ir.Module) -> ir.Value:
    if "zeros" not in module.globals:
        zeros = ir.GlobalVariable(module, ir.ArrayType(BYTE, _ZERO_BYTES), "zeros")
        zeros.initializer, zeros.align = zeros.value_type(None), 64
        zeros.linkage, zeros.global_constant = "internal", True
        opaque(zeros)
    return module.globals["zeros"]
