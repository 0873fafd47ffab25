"""One table of each feature through each interface, beside its peer, with the worst ratio first.

    python benchmarks/all.py [GROUP ...]

The groups are the functions of the files in rows/. Each has a process of its own, in which the
engines take turns on the same cores. A ratio is the fastest peer's time over nncomp's, as the
median over the turns. The exit status is 1 if a group fails, or a result is not its first peer's.
"""

import concurrent.futures
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
from rows import interfaces, jobs, models
from turns import timed, times_in_turns

GROUPS = {x.__name__: x for file in (models, interfaces, jobs) for x in file.GROUPS}


def distance(actual, expected):
    """Relative L2 for tensors, and for texts whether they differ."""
    if isinstance(expected, str):
        return float(actual.split() != expected.split())
    actual, expected = np.ravel(actual), np.ravel(expected)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def duration(seconds):
    scale, unit = next(x for x in ((1, "s"), (1e-3, "ms"), (0, "us")) if seconds >= x[0])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def measured(row):
    calls = {"nncomp": row.ours, **row.peers}
    ours, first, *_ = (timed(call).result for call in calls.values())
    error = distance(ours, first)
    times = times_in_turns(calls, turns=5)
    peer = min(row.peers, key=lambda name: np.median(times[name]))
    ratio = float(np.median(times[peer] / times["nncomp"]))
    own, theirs = (duration(np.median(times[name])) for name in ("nncomp", peer))
    cells = row.feature, row.interface, row.given, own, peer, theirs, f"{ratio:.2f}"
    wrong = "" if error <= row.tolerance else f" WRONG by {error:.0e}"
    print(line := f"| {' | '.join(cells)} |{wrong}", file=sys.stderr, flush=True)
    return ratio, line, bool(wrong)


def run_group(name):
    warnings.simplefilter("ignore")  # the exporters'
    with tempfile.TemporaryDirectory() as folder:
        return [measured(row) for row in GROUPS[name](Path(folder))]


def main(names):
    if unknown := set(names) - set(GROUPS):
        return f"there is no group {min(unknown)!r}; there are {', '.join(GROUPS)}"
    results, failures, context = [], [], multiprocessing.get_context("spawn")
    for name in names or GROUPS:
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            try:
                results += process.submit(run_group, name).result()
            except Exception as error:
                failures.append(f"{name} failed: {error!r:.300}")
    print("| Feature | Interface | Input | nncomp | Peer | Its time | Ratio |")
    print("|---|---|---|--:|---|--:|--:|")
    print(*(line for _, line, _ in sorted(results)), *failures, sep="\n")
    return int(bool(failures) or any(wrong for *_, wrong in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
