"""The ways in which the GPU benchmarks time a call, and PyTorch's engines."""

import contextlib
import statistics
import time

import torch


def until_done(call):
    """Seconds on the host's clock, from the call until the card has finished."""
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def on_card(call, calls=10):
    """The card's seconds for a call that does not wait. All are queued before the first starts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(calls * 1_000_000)  # cycles
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def in_turns(engines, measure=until_done, turns=9, best_of=10):
    """For each engine, the median over its turns of its best time in each."""
    calls = engines.values()
    rows = [[min(measure(call) for _ in range(best_of)) for call in calls] for _ in range(turns)]
    return dict(zip(engines, map(statistics.median, zip(*rows))))


def torch_engines(function, arguments, card=None):
    """`card` is a lock, held while cuDNN times its candidates."""
    torch.backends.cudnn.benchmark = True
    with card or contextlib.nullcontext():
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up on a side stream
            function(*arguments)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(*arguments)
    fast = torch.compile(function, mode="reduce-overhead", dynamic=False)
    for _ in range(3):  # it compiles, records, and replays
        fast(*arguments)
    return {
        "eager": lambda: function(*arguments),
        "CUDA graph": graph.replay,
        "torch.compile": lambda: fast(*arguments),
    }


def report(title, times, error):
    """Gives nncomp's speed over that of the fastest other engine."""
    cells = " | ".join(f"{engine} {value * 1e3:.3f} ms" for engine, value in times.items())
    ratio = min(value for engine, value in times.items() if engine != "nncomp") / times["nncomp"]
    print(f"{title}: {cells} | ratio {ratio:.2f} | error {error:.1e}", flush=True)
    return ratio


def relative_error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()
