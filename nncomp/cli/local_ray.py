"""Keeps a Ray that starts on this machine from talking to any other."""

import contextlib
import os
import site
from collections.abc import Iterator, Mapping

from nncomp import files

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it reports that reporting is off
    # On any system this means loopback only, so Ray looks up no route to find its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, each worker would fetch packages
    "RAY_ADDRESS": None,
    "RAY_REDIS_ADDRESS": None,
}


@contextlib.contextmanager
def local_settings() -> Iterator[contextlib.AbstractContextManager[None]]:
    """Ray must be imported inside this, since it reads some of these variables once.

    Ray must be started inside the context that this gives, which sets another home folder. The
    rest of the process keeps the user's, whose credentials it may need for a URI.
    """
    folder = os.environ.get("RAY_TMPDIR")
    settings = _SETTINGS | {"RAY_TMPDIR": folder and str(files.user_path(folder))}
    with files.scratch_folder() as home, _variables(settings):
        # Without this file Ray asks the clouds' metadata services where it is, reporting or not.
        files.write_text(home / "ray_bootstrap_config.yaml", "{}")
        yield _variables({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()})


@contextlib.contextmanager
def _variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    earlier = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(earlier)
