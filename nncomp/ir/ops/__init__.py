"""The ops. A class makes one node; a function in lower case composes several, or none."""

from nncomp.ir.ops.assigning import Trimmed, UpdateSlice
from nncomp.ir.ops.borders import PadByBorder
from nncomp.ir.ops.checks import Check, Fail, check
from nncomp.ir.ops.compositions import (
    adaptive_pool,
    checked_positions,
    coordinates,
    cumulate,
    einsum,
    flip,
    move_axis,
    pick,
    place_among,
    positions,
    scatter_elements,
    scatter_points,
    top,
    true_positions,
)
from nncomp.ir.ops.custom import Custom
from nncomp.ir.ops.elementwise import (
    Abs,
    Add,
    And,
    Binary,
    Bitcast,
    Cast,
    Ceil,
    Div,
    Equal,
    Erf,
    Exp,
    Floor,
    Fmod,
    Gelu,
    GeluTanh,
    IsNaN,
    Less,
    LessEqual,
    LibraryFunction,
    Log,
    Log1p,
    Maximum,
    Minimum,
    Mod,
    Mul,
    Neg,
    Not,
    Or,
    Pow,
    Round,
    ShiftLeft,
    ShiftRight,
    Sigmoid,
    Sqrt,
    Sub,
    Tanh,
    Unary,
    Where,
    Widen,
    Xor,
    cast,
    clip,
    floor_divide,
    widened,
)
from nncomp.ir.ops.fourier import Fourier
from nncomp.ir.ops.indexing import (
    Concat,
    Gather,
    GatherElements,
    GatherND,
    GatherRows,
    Lookup,
    Pad,
    pad,
)
from nncomp.ir.ops.kinds import (
    Composite,
    Elementwise,
    Formula,
    Rearrangement,
    Reduction,
    Scheduled,
    Serial,
    View,
)
from nncomp.ir.ops.layers import Attention, LogSoftmax, Normalize, Softmax
from nncomp.ir.ops.memory import Bind, MultiResult, Result, Store
from nncomp.ir.ops.packed import PackedAttention, Visibility
from nncomp.ir.ops.quantized import Dequantize, Quantize, RoundToInt8, integer_product, with_sign
from nncomp.ir.ops.random import random_key, random_normal, random_uniform, spread
from nncomp.ir.ops.reductions import MatMul, Mean, Reduce, position_of_extreme, reduce
from nncomp.ir.ops.serial import Cumulate, ScatterRows, Suppress
from nncomp.ir.ops.sorting import TopPositions
from nncomp.ir.ops.sources import (
    Constant,
    Input,
    Iota,
    IsGiven,
    RandomState,
    Sizes,
    State,
    constant,
    scalar,
    sizes,
)
from nncomp.ir.ops.stretching import Stretch
from nncomp.ir.ops.transposed_conv import conv_transpose
from nncomp.ir.ops.views import (
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    along,
    broadcast,
    flat,
    reshape,
    swap_last_axes,
)
from nncomp.ir.ops.windows import Conv, Pool, Window, crop_or_pad
