"""The support library that every artifact carries, and that an exported library links in.

docs/artifact-format.md specifies its interface. A process loads one copy for each SUPPORT_VERSION
and never unloads it, so raise that number with any change that a model or the runtime relies on.
"""

from importlib import resources

_PARTS = ("common", "pool", "machine", "workspace", "states", "stack", "contexts")


def support_source() -> bytes:
    return b"\n".join(resources.files(__package__).joinpath(f"{x}.c").read_bytes() for x in _PARTS)
