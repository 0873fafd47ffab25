"""PyTorch's own samples of each op, in float32, through both ways in and against eager PyTorch.

python benchmarks/op_db.py [OP ...] [--route compile|export] [--jobs N] [--results FILE]

"compile" is `torch.compile`, where every sample must be right. "export" is `nncomp.compile`, which
may also refuse. Types and shapes must be equal, and values within 1e-4, absolute plus relative.
Through "compile", strides and what becomes of the inputs are compared too. The exceptions:

- An op such as `empty` leaves its values open, so they are not compared.
- An artifact has its own generator. Each element of a random op is drawn 400 times, and must pass
  a Kolmogorov-Smirnov test against eager's draws. `torch.compile` must give eager's very numbers.
"""

import argparse
import collections
import contextlib
import copy
import functools
import json
import multiprocessing
import os
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import nncomp
from nncomp.ir import evaluator
from nncomp.runtime import ndarray
from nncomp.torch_backend import calls, splitting

OPS = {
    op.full_name: op
    for op in database.op_db
    # Eager PyTorch runs the jiterator's ops only on a GPU.
    if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")
}
ROUTES = "export", "compile"
FAULTS = "wrong", "failed"
LEAST_RIGHT = 0.82
TOLERANCE = 1e-4
DRAWS, RANKS_APART = 400, 90  # equal distributions differ by more about once in a billion


class Sample(torch.nn.Module):
    """An op with its arguments, as a function of the tensors among them."""

    def __init__(self, op, sample):
        super().__init__()
        self.op, self.has_open_values = op.op, op.has_nondeterministic_output
        self.leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self.places = [at for at, x in enumerate(self.leaves) if torch.is_tensor(x)]
        tensors = [self.leaves[at].detach() for at in self.places]
        self.leaves = [None if torch.is_tensor(x) else x for x in self.leaves]
        # A deep copy keeps the whole storage, and so the strides and the offset.
        self.inputs = lambda: tuple(
            x.clone() if x.layout != torch.strided else copy.deepcopy(x) for x in tensors
        )
        self.eval()

    def forward(self, *tensors):
        leaves = list(self.leaves)
        for at, x in zip(self.places, tensors):
            leaves[at] = x
        arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        return self.op(*arguments, **keywords)


class Evaluated:
    """A loaded module's stand-in, which saves the time that native code takes to build."""

    def __init__(self, graph, *_):
        self.graph, self.inputs, self.calls = graph, evaluator.input_specs(graph), 0

    def run(self, feeds):
        self.calls += 1
        results = evaluator.evaluate(self.graph, feeds, seed=self.calls)
        return {name: ndarray.array(x.copy(order="C")) for name, x in results.items()}


def leaves_of(results):
    return [x for x in pytree.tree_leaves(results) if x is not None]


def assert_close(got, expected, values=True):
    for x, y in zip(got, expected, strict=True):
        if not values:
            x, y = torch.zeros_like(x), torch.zeros_like(y)
        torch.testing.assert_close(x, y, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)


def assert_alike(got, expected):
    """Each has one list of results for each draw."""
    assert_close(got[0], expected[0], values=False)
    for draws in zip(zip(*got), zip(*expected)):
        a, b = (torch.stack(x).double().sort(0).values for x in draws)
        for low, high in (a, b), (b, a):
            low, high = low[:-RANKS_APART], high[RANKS_APART:]
            close = torch.isclose(low, high, TOLERANCE, TOLERANCE, equal_nan=True)
            assert ((low <= high) | close).all(), "the distributions differ"


def strides_of(results):
    """Those that mean something: of an axis with several elements, in a tensor that has any."""
    dense = [x for x in results if torch.is_tensor(x) and x.layout == torch.strided and x.numel()]
    return [[step for step, size in zip(x.stride(), x.shape) if size > 1] for x in dense]


def seeded(function, inputs):
    torch.manual_seed(0)
    return leaves_of(function(*inputs))


def through_compile(sample, native, backend="nncomp"):
    """It gives how much of the sample ran in nncomp's code."""
    theirs, ours = sample.inputs(), sample.inputs()
    expected = seeded(sample, theirs)
    torch.compiler.reset()
    splitting._warned.clear()
    (breaks := torch._dynamo.utils.counters["graph_break"]).clear()
    region = calls.CompiledRegion
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(region, "__call__", autospec=True, side_effect=region.__call__) as run,
        contextlib.nullcontext()
        if native
        else mock.patch.object(calls, "load_compiled", Evaluated),
    ):
        got = seeded(torch.compile(sample, backend=backend), ours)
    assert_close(got, expected, not sample.has_open_values)
    assert_close(ours, theirs, not sample.has_open_values)
    assert strides_of(got) == strides_of(expected), f"{strides_of(got)}, not {strides_of(expected)}"
    left = [str(x.message) for x in caught if str(x.message).startswith("nncomp ")]
    ran = run.call_count > sum(x.startswith("nncomp left a call") for x in left)
    if left or breaks:
        return "right, partly compiled" if ran else "right, in eager", " ".join([*left, *breaks])
    return "right, wholly compiled" if ran else "right, with nothing to compute", ""


def through_export(sample, native):
    expected, state = seeded(sample, sample.inputs()), torch.get_rng_state()
    is_random = not torch.equal(state, torch.manual_seed(0).get_state())
    try:
        graph = nncomp.load(sample, example_inputs=sample.inputs())
        module = nncomp.compile(graph).load(threads=1) if native else Evaluated(graph)
    except nncomp.NncompError as error:
        return "refused", str(error)
    inputs = sample.inputs()

    def run():
        results = module.run({x.name: y for x, y in zip(module.inputs, inputs, strict=True)})
        pairs = zip(map(torch.from_dlpack, results.values()), expected, strict=True)
        return [x if torch.is_tensor(like) else x.item() for x, like in pairs]

    try:
        first = run()
    except nncomp.NncompError as error:
        return "refused when run", str(error)
    if is_random:
        eager = [leaves_of(sample(*sample.inputs())) for _ in range(DRAWS)]
        assert_alike([run() for _ in range(DRAWS)], eager)
    else:
        assert_close(first, expected, not sample.has_open_values)
    assert_close(inputs, sample.inputs())
    return "right", ""


def outcome_of(function, *arguments):
    try:
        return function(*arguments)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"


def check(route, name, seed=0, count=2, native=True):
    """A record for each of the op's samples that the seed picks."""
    op, records = OPS[name], []
    samples = list(op.sample_inputs("cpu", torch.float32))
    chosen = random.Random(f"{name} {seed}").sample(range(len(samples)), min(count, len(samples)))
    for number in chosen:
        sample = Sample(op, samples[number])
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            # The database would seed the generator inside the op, where no compiler can follow.
            mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k)),
        ):
            through = through_compile if route == "compile" else through_export
            outcome, detail = outcome_of(through, sample, native)
            if outcome in FAULTS and route == "compile":
                alone, _ = outcome_of(through, sample, native, "aot_eager")
                detail = f"(aot_eager is {alone} too) " * (alone in FAULTS) + detail
        detail = " ".join(detail.split())[:400]
        records.append(
            {"route": route, "op": name, "sample": number, "outcome": outcome, "detail": detail}
        )
    return records


def summarize(records, is_whole):
    """Whether they pass. Only the whole database is held to a share of right samples."""
    passes = True
    for route in ROUTES:
        counts = collections.Counter(x["outcome"] for x in records if x["route"] == route)
        for outcome, count in sorted(counts.items()):
            print(f"{route:8} {count:5} {count / counts.total():6.1%}  {outcome}")
        passes &= not any(counts[x] for x in FAULTS)
        if route == "export" and is_whole:
            passes &= counts["right"] >= LEAST_RIGHT * counts.total()
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help="such as linalg.inv; by default, all")
    parser.add_argument("--route", choices=ROUTES)
    parser.add_argument("--some", type=int, default=0, metavar="N", help="add N ops at random")
    parser.add_argument("--samples", type=int, default=2, help="of each op")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples, and those ops")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--evaluator", action="store_true", help="NumPy in place of native code")
    parser.add_argument("--results", type=Path, help="a file of outcomes, to add to and go on from")
    parser.add_argument("--again", nargs="+", default=FAULTS, help="the kept outcomes to run again")
    options = parser.parse_args()
    if unknown := set(options.ops) - set(OPS):
        parser.error(f"op_db has no {min(unknown)} in float32")
    os.environ["NNCOMP_CACHE_BYTES"] = "0"
    torch.set_num_threads(1)
    path = options.results or Path(os.devnull)
    kept = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    done = {(x[0]["route"], x[0]["op"]): x for x in kept}
    routes = [options.route] if options.route else ROUTES
    names = options.ops + random.Random(options.seed).sample(list(OPS), options.some)
    wanted = [(route, name) for route in routes for name in names or OPS]
    tasks = [
        task
        for task in wanted
        if task not in done or any(x["outcome"] in options.again for x in done[task])
    ]
    run = functools.partial(
        check, seed=options.seed, count=options.samples, native=not options.evaluator
    )
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for task, records in zip(tasks, pool.map(run, *zip(*tasks))):
            done[task] = records
            with path.open("a") as file:
                file.write(f"{json.dumps(records)}\n" if records else "")
            for x in records:
                if x["outcome"] in FAULTS or options.ops:
                    print(*x.values(), flush=True)
    return summarize([x for task in wanted for x in done[task]], not names)


if __name__ == "__main__":
    sys.exit(not main())
