"""Which card runs which code."""

from collections.abc import Mapping
from typing import Any

from nncomp.runtime.errors import ArtifactError
from nncomp.runtime.gpu.driver import Card

Capability = tuple[int, int]

_NUMBERS = "75", "80", "86", "87", "89", "90", "90a", "100", "103", "110", "120", "121"
TARGETS = tuple(f"cuda:sm_{number}" for number in _NUMBERS)
_TEGRAS = {(8, 7), (10, 1), (11, 0)}  # Orin, and Thor under both of its numbers
_RESERVED_SHARED_BYTES = 1024  # of each block, for the driver


def _capability(target: str) -> Capability:
    return divmod(int(target.removeprefix("cuda:sm_").removesuffix("a")), 10)


def runs_on(target: str, card: Capability) -> bool:
    """From its PTX at least. A target such as sm_90a has instructions that later cards lack."""
    return _capability(target) == card if target.endswith("a") else _capability(target) <= card


def is_native(target: str, card: Capability) -> bool:
    """Whether the card runs its machine code. That needs one major version, and no Tegra shares
    machine code with any other chip."""
    own = _capability(target)
    return own == card or (own[0] == card[0] and _TEGRAS.isdisjoint((own, card)))


def _preference(target: str, card: Capability) -> tuple[Any, ...]:
    return is_native(target, card), _capability(target), target


def best_target(card: Capability) -> str | None:
    usable = (target for target in TARGETS if runs_on(target, card))
    return max(usable, key=lambda target: _preference(target, card), default=None)


def needs(card: Card) -> str:
    """What to compile for, in words."""
    if target := best_target(card.capability):
        return f"cuda:{card.index} needs {target}"
    own, least = ("{}.{}".format(*x) for x in (card.capability, _capability(TARGETS[0])))
    return f"cuda:{card.index} has compute capability {own}, where nncomp needs {least} or later"


def choose_variant(manifest: Mapping[str, Any], card: Card) -> dict[str, Any]:
    """The newest that the card can run, with machine code before PTX."""

    def fits(variant: Mapping[str, Any]) -> bool:
        most = max((x["shared_bytes"] for x in variant["functions"].values()), default=0)
        room = card.shared_bytes - _RESERVED_SHARED_BYTES
        return runs_on(variant["target"], card.capability) and most <= room

    if usable := [x for x in manifest["variants"] if x["kind"] == "cuda" and fits(x)]:
        return max(usable, key=lambda variant: _preference(variant["target"], card.capability))
    found = ", ".join(variant["target"] for variant in manifest["variants"])
    raise ArtifactError(f"it is for {found}, and {needs(card)}")
