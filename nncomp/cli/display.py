"""What the commands print. Names come from models, so they are never read as markup."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_FEW = 32  # elements, which are shown in full


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" is of a column of numbers."""
    from rich import box  # which takes as long to import as a small command to run
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headings
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def describe_tensors(arrays: Mapping[str, Any]) -> str:
    return printable(", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in arrays.items()))


def summary(name: str, array: np.ndarray) -> str:
    """A few elements. Of many, also the range, and where the largest is."""
    numbers = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    lines = [describe_tensors({name: array})]
    if array.size > _FEW:
        with np.errstate(all="ignore"):
            least, mean, most = numbers.min(), numbers.mean(dtype=np.float64), numbers.max()
        place = list(map(int, np.unravel_index(numbers.argmax(), array.shape)))
        lines.append(f"  min {least:.6g}, mean {mean:.6g}, max {most:.6g} at {place}")
    lines.append("  " + np.array2string(numbers, threshold=_FEW, precision=6, prefix="  "))
    return "\n".join(lines)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def show_pass(run: Any) -> None:
    """A hook: the time, the nodes and the firings, on standard error."""
    counts = collections.Counter(firing.rule for firing in run.firings)
    fired = "".join(f"; {rule} x{count}" for rule, count in counts.items())
    nodes = f"{len(run.before.values)} -> {len(run.after.values)} nodes"
    print(printable(f"{run.name}: {duration(run.seconds)}, {nodes}{fired}"), file=sys.stderr)


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and nothing in a log."""
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with _terminal_bar(*columns) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda stage, done, total: bar.update(
            task, description=stage.replace("_", " "), completed=done, total=total
        )


def _terminal_bar(*columns: Any) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def counting(things: str, quiet_seconds: float = 2) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. In a log, a line for each twentieth of the things."""
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with _terminal_bar(*columns) as bar:
        task = bar.add_task(things, total=None)

        def update(done: int, total: int) -> None:
            earlier = bar.tasks[0].completed
            bar.update(task, completed=done, total=total)
            is_slow = (bar.tasks[0].elapsed or 0) >= quiet_seconds
            if bar.disable and is_slow and done and 20 * done // total > 20 * earlier // total:
                print(f"{done:,} of {total:,} {things}", file=sys.stderr)

        yield update
