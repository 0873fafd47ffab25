"""Which instruction-set features this CPU has, under LLVM's names for them.

The CPU itself is asked, since /proc/cpuinfo describes the host under an emulator.
"""

import ctypes
import functools
import platform
from collections.abc import Collection, Iterator

_EAX, _EBX, _ECX, _EDX = range(4)
_XCR0 = (-1, 0, 0)  # which register files the kernel saves
_AVX_STATE, _AVX512_STATE, _AMX_STATE = 0x06, 0xE6, 0x60000
ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 0x1023, 18
_HWCAP, _HWCAP2 = (16, 0, 0), (26, 0, 0)

# (arguments of nncomp_cpu_word, bits of XCR0 that the features need, bit of each feature)
_Word = tuple[int, int, int]
_Table = list[tuple[_Word, int, dict[str, int]]]
_TABLES: dict[str, _Table] = {
    "x86_64": [
        ((1, 0, _ECX), 0, {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20}),
        ((1, 0, _ECX), 0, {"movbe": 22, "popcnt": 23}),
        ((1, 0, _ECX), _AVX_STATE, {"fma": 12, "avx": 28, "f16c": 29}),
        ((0x80000001, 0, _ECX), 0, {"sahf": 0, "lzcnt": 5}),
        ((7, 0, _EBX), 0, {"bmi": 3, "bmi2": 8}),
        ((7, 0, _EBX), _AVX_STATE, {"avx2": 5}),
        ((7, 0, _EBX), _AVX512_STATE, {"avx512f": 16, "avx512dq": 17, "avx512cd": 28}),
        ((7, 0, _EBX), _AVX512_STATE, {"avx512bw": 30, "avx512vl": 31}),
        ((7, 0, _ECX), _AVX512_STATE, {"avx512vnni": 11}),
        ((7, 0, _EDX), _AMX_STATE, {"amx-bf16": 22, "amx-int8": 25}),
        ((7, 1, _EAX), _AVX_STATE, {"avxvnni": 4}),
        ((7, 1, _EAX), _AVX512_STATE, {"avx512bf16": 5}),
    ],
    "aarch64": [
        (_HWCAP, 0, {"neon": 1, "dotprod": 20}),
        (_HWCAP2, 0, {"i8mm": 13, "bf16": 14}),
    ],
}


@functools.cache
def host_features(support: ctypes.CDLL) -> frozenset[str]:
    features: set[str] = set()
    for word, state, bits in _TABLES[platform.machine()]:
        if not state or support.nncomp_cpu_word(*_XCR0) & state == state:
            value = support.nncomp_cpu_word(*word)
            features.update(name for name, bit in bits.items() if value >> bit & 1)
    return frozenset(features)


def is_permitted(features: Collection[str]) -> bool:
    """Whether Linux lets this process use features that the CPU has. Only AMX must be asked for."""
    if not any(name.startswith("amx-") for name in features):
        return True
    return not ctypes.CDLL(None).arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def required_bits(architecture: str, features: Collection[str]) -> Iterator[tuple[str, _Word, int]]:
    """For each feature, the words in which all of some bits must be set."""
    for word, state, bits in _TABLES[architecture]:
        for name in (name for name in bits if name in features):
            yield name, word, 1 << bits[name]
            if state:
                yield name, _XCR0, state
