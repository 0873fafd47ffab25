"""The targets that can be named, and the one that describes this machine."""

import ctypes
import dataclasses
import platform
from pathlib import Path

import llvmlite.binding as llvm

from nncomp.ir.target import DOT_EXTENSIONS, MATRIX_EXTENSIONS, Cpu, Gpu, Target
from nncomp.runtime.errors import DeviceError, NncompError, unknown_name
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.compatibility import best_target, needs

_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_V4_EXTENSIONS = ("amx-bf16", "amx-int8", "avx512bf16", "avx512vnni")

# For each architecture, the most capable first, with every extension that it may be given.
TARGETS = (
    Cpu("cpu:x86-64-v4", "x86_64", _V4, 512, 32, 1 << 20, _V4_EXTENSIONS),
    Cpu("cpu:x86-64-v3", "x86_64", _V3, 256, 16, 512 << 10, ("avxvnni",)),
    Cpu("cpu:x86-64-v2", "x86_64", _V2, 128, 16, 256 << 10),
    Cpu("cpu:aarch64", "aarch64", ("neon",), 128, 32, 1 << 20, ("bf16", "dotprod", "i8mm")),
)
# AMD's cores, by LLVM's names. Their adders are apart from their FMA units; Intel's share a port.
_ZEN = {
    "znver3": "cpu:x86-64-v3",
    "znver4": "cpu:x86-64-v4+avx512bf16+avx512vnni",
    "znver5": "cpu:x86-64-v4+avx512bf16+avx512vnni",
}
_AMPERE = "mma", "cp.async", "mma.bf16"
_HOPPER = *_AMPERE, "griddepcontrol"
GPUS = {
    target.name: target
    for target in (
        Gpu("cuda:sm_75", 40, 63 << 10, ("mma",)),
        Gpu("cuda:sm_80", 108, 163 << 10, _AMPERE),
        Gpu("cuda:sm_86", 82, 99 << 10, _AMPERE),
        Gpu("cuda:sm_87", 16, 163 << 10, _AMPERE),
        Gpu("cuda:sm_89", 128, 99 << 10, _AMPERE),
        Gpu("cuda:sm_90", 132, 227 << 10, _HOPPER),
        Gpu("cuda:sm_90a", 132, 227 << 10, (*_HOPPER, "wgmma")),
        Gpu("cuda:sm_100", 148, 227 << 10, _HOPPER),
        Gpu("cuda:sm_103", 148, 227 << 10, _HOPPER),
        Gpu("cuda:sm_110", 20, 227 << 10, _HOPPER),
        Gpu("cuda:sm_120", 170, 99 << 10, _HOPPER),
        Gpu("cuda:sm_121", 48, 99 << 10, _HOPPER),
    )
}
_LEVEL2_CACHE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


def resolve_target(name: str) -> Target:
    """From "cpu", or a name with any extensions, as in "cpu:aarch64+dotprod+bf16"."""
    if platform.system() != "Linux":
        raise NncompError(f"compiling needs Linux, and this is {platform.system()}")
    if name == "cpu":
        return _host()
    if name == "cuda":
        return _host_gpu()
    if str(name) in GPUS:
        return GPUS[name]
    cores = {f"cpu:{core}": core for core in _ZEN}
    if core := cores.get(str(name)):
        return _for_core(_named_cpu(_ZEN[core]), core)
    if str(name).split("+")[0] not in (levels := [target.name for target in TARGETS]):
        raise unknown_name("target", name, ["cpu", *levels, *cores, "cuda", *GPUS])
    return _named_cpu(str(name))


def _for_core(target: Cpu, core: str) -> Cpu:
    pairs = core in _ZEN and "fma" in target.features
    return dataclasses.replace(target, tune_for=core, has_spare_adders=pairs)


def _named_cpu(name: str) -> Cpu:
    by_name = {target.name: target for target in TARGETS}
    base, *extensions = name.split("+")
    for extension in extensions:
        if extension not in by_name[base].extensions:
            raise unknown_name(f"{base} extension", extension, by_name[base].extensions)
    extensions += [DOT_EXTENSIONS[t][0] for t, x in MATRIX_EXTENSIONS.items() if x in extensions]
    return dataclasses.replace(by_name[base], extensions=tuple(sorted(set(extensions))))


def _host_gpu() -> Target:
    """The newest that this machine's first card can run, with that card's multiprocessors."""
    try:
        card = driver.card(0)
    except DeviceError as error:
        raise DeviceError(f"{error}. To compile without a GPU, name one: cuda:sm_90") from error
    if not (name := best_target(card.capability)):
        raise DeviceError(needs(card))
    return dataclasses.replace(GPUS[name], multiprocessors=card.multiprocessors)


def _linux_offers_amx() -> bool:
    """By arch_prctl(ARCH_GET_XCOMP_SUPP). A sandbox may show the CPU's features and lack that."""
    states = ctypes.c_uint64()
    ctypes.CDLL(None).arch_prctl(0x1021, ctypes.byref(states))
    return bool(states.value >> 18 & 1)


def _host() -> Target:
    present = {name for name, has in llvm.get_host_cpu_features().items() if has} | {"neon"}
    if "amx-tile" in present and not _linux_offers_amx():
        present -= set(MATRIX_EXTENSIONS.values())
    for target in TARGETS:
        if target.architecture == platform.machine() and present.issuperset(target.features):
            cache = target.level2_cache_bytes
            if _LEVEL2_CACHE.exists():
                cache = int(_LEVEL2_CACHE.read_text().strip().removesuffix("K")) << 10 or cache
            return dataclasses.replace(
                _for_core(target, llvm.get_host_cpu_name()),
                level2_cache_bytes=cache,
                extensions=tuple(name for name in target.extensions if name in present),
            )
    raise NncompError(f"nncomp needs x86-64-v2 or aarch64, and this is {platform.machine()}")
