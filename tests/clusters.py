"""A Ray that talks to nothing but this machine. As a script, it runs a command with one."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from nncomp.cli.local_ray import local_settings


@contextlib.contextmanager
def private_ray():
    """Import Ray inside this: it reads some of these variables once."""
    with local_settings() as starting, starting:  # noqa: SIM117
        with mock.patch.dict(os.environ, RAY_TMPDIR=os.environ["HOME"]):
            yield


@contextlib.contextmanager
def two_nodes():
    """Of one core each. This process is connected, and gets the address."""
    with private_ray(), contextlib.ExitStack() as stack:
        import ray
        from ray.cluster_utils import Cluster

        stack.callback((cluster := Cluster()).shutdown)
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=1 << 30)
        stack.enter_context(ray.init(cluster.address))
        yield cluster.address


if __name__ == "__main__":
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    with private_ray():
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
