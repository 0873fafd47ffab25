"""The reference models through torch.compile, beside Inductor and `nncomp.compile`.

python benchmarks/from_torch.py [NAME ...]
"""

import statistics
import sys
import time
import warnings

import numpy as np
import torch
import zoo

import nncomp

TURNS, SECONDS = 7, 0.3


def times_in_turns(calls, turns=TURNS, seconds=SECONDS):
    """For each call, its median time in each turn."""
    medians = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(0.05)  # the last engine's threads stop spinning
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians[name].append(statistics.median(times))
    return {name: np.array(each) for name, each in medians.items()}


def routes(model, tensors):
    """Each has a function of its own, so that Dynamo never looks through another's guards."""

    def inductor():
        return model(*tensors)

    def live():
        return model(*tensors)

    def frozen():
        return model(*tensors)

    torch.compiler.reset()
    return {
        "inductor": torch.compile(inductor),
        "live": torch.compile(live, backend="nncomp"),
        "frozen": torch.compile(frozen, backend="nncomp", options={"freeze": True}),
    }


def compare(name):
    feeds = dict(np.load(zoo.build(name) / "inputs.npz"))
    model = zoo.first_output(zoo.TORCH_MODELS[name](), list(feeds))
    tensors = tuple(map(torch.from_numpy, feeds.values()))
    module, expected = nncomp.compile(model, example_inputs=tensors).load(), model(*tensors)
    calls = routes(model, tensors) | {"artifact": lambda: module(*feeds.values())}
    error = max(
        float((torch.from_dlpack(call()) - expected).norm() / expected.norm())
        for call in calls.values()
    )
    times = times_in_turns(calls)
    ratio, frozen = (
        np.median(times[a] / times[b]) for a, b in (("inductor", "live"), ("frozen", "artifact"))
    )
    cells = " | ".join(f"{route} {np.median(x) * 1e3:.3f} ms" for route, x in times.items())
    summary = f"{ratio:.2f}x Inductor; frozen takes {frozen:.2f} of the artifact; error {error:.0e}"
    print(f"{name:21} {cells} | {summary}", flush=True)
    assert error < 1e-4
    return ratio


def cost_of_a_call(count):
    """With many weights, and next to nothing to compute."""
    weights = torch.nn.ParameterList(torch.ones(1) for _ in range(count))
    calls = routes(lambda x: sum(weights, x), [torch.ones(1)])
    for call in calls.values():
        call()
    times = times_in_turns(calls)
    cells = ", ".join(f"{route} {np.median(x) * 1e6:.0f} us" for route, x in times.items())
    print(f"A call with {count} weights: {cells}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    warnings.filterwarnings("error", "nncomp")  # nothing may be left to eager PyTorch
    ratios = list(map(compare, sys.argv[1:] or zoo.TORCH_MODELS))
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x Inductor")
    cost_of_a_call(1)
    cost_of_a_call(200)
