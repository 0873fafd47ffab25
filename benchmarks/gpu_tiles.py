"""The timings behind the GPU's tile model, and its fit.

    python benchmarks/gpu_tiles.py time    # on an H100; it writes gpu_tiles.csv
    python benchmarks/gpu_tiles.py fit     # anywhere

"time" runs each float16 product in the tilings that the model ranks first. "fit" fits the model's
constants for `wgmma` to every other product, and scores both those and today's on the rest.
"""

import argparse
import concurrent.futures
import csv
import dataclasses
import itertools
import multiprocessing
import statistics
import tempfile
from pathlib import Path

import numpy as np

import nncomp
from nncomp.ir import Graph, ops
from nncomp.schedules.gpu import tiling
from nncomp.schedules.gpu.accumulators import WarpGroupAccumulator
from nncomp.targets import GPUS

TIMINGS, TARGET = Path(__file__).with_suffix(".csv"), GPUS["cuda:sm_90a"]
COLUMNS = "m", "n", "k", "tile_m", "tile_n", "tile_k", "splits", "stages", "nanoseconds"
MATRICES = (384, 1536), (512, 512), (1024, 4096), (3072, 1024), (1280, 320), (2048, 2048)
PRODUCTS = [(m, n, k) for m in (49, 256, 1500, 8192) for n, k in MATRICES[:: 1 if m % 2 else -1]]
CANDIDATES, COPIES = 8, 8  # tilings of a product, and products with their own weights in one model
SHARED = "_FETCHED", "_DRAINED", "_ADDED", "_START", "_LAUNCH", "_SPLIT", "_EXPOSED"


def modelled(m, n, k):
    return tiling.Product(1, m, n, k, "float16", True, TARGET)


def compile_to(path, product, chosen):
    (m, n, k), random = product, np.random.default_rng(0)
    tiling.choose = lambda *_: chosen
    x = ops.Input("x", "float16", (m, k))
    matrices = (np.resize(random.standard_normal(9973).astype("f2"), (k, n)) for _ in range(COPIES))
    outputs = {f"y{at}": x @ ops.Constant(matrix) for at, matrix in enumerate(matrices)}
    nncomp.compile(Graph([x], outputs), TARGET.name, precision="float16").save(path)


def nanoseconds(path, product):
    import gpu_timing
    import torch

    module, x = nncomp.runtime.load_module(path), torch.randn(product[::2], device="cuda").half()
    outputs = module.run(inputs := {"x": nncomp.runtime.from_dlpack(x)})
    runs = (
        gpu_timing.on_card(lambda: module.dispatch(inputs, outputs, stream=0), 5) for _ in range(3)
    )
    return round(min(runs) / COPIES * 1e9)


def measure():
    cases = [(x, chosen) for x in PRODUCTS for chosen in modelled(*x).ranked(True)[:CANDIDATES]]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.nnc") for number in range(len(cases))]
        with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
            list(pool.map(compile_to, paths, *zip(*cases)))
        rows = [
            (*product, *chosen.tile, *chosen[1:], nanoseconds(path, product))
            for path, (product, chosen) in zip(paths, cases)
        ]
    with TIMINGS.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def use(constants):
    *shared, multiply_adds, step_time = constants
    vars(tiling).update(zip(SHARED, shared))
    unit = tiling._UNITS[WarpGroupAccumulator]
    unit = dataclasses.replace(unit, multiply_adds=multiply_adds, step_time=step_time)
    tiling._UNITS[WarpGroupAccumulator] = unit


def predicted(rows):
    times = (modelled(*x[:3]).time(tiling.Tiling(tuple(x[3:6]), *x[6:8])) for x in rows.tolist())
    return np.fromiter(times, float)


def regret(products):
    """The geometric mean of the chosen tiling's time over the best one's."""
    ratios = (rows[predicted(rows).argmin(), -1] / rows[:, -1].min() for rows in products)
    return statistics.geometric_mean(ratios)


def fit():
    from scipy.optimize import least_squares

    table = np.loadtxt(TIMINGS, int, delimiter=",", skiprows=1)
    products = [np.array(list(rows)) for _, rows in itertools.groupby(table, lambda x: (*x[:3],))]
    seen, unseen = np.concatenate(products[::2]), products[1::2]
    unit = tiling._UNITS[WarpGroupAccumulator]
    today = np.array([*(vars(tiling)[x] for x in SHARED), unit.multiply_adds, unit.step_time])
    print(f"today's constants: {regret(unseen):.3f} of the best time, on the products held out")

    def residuals(logarithms):
        use(today * np.exp(logarithms[1:]))
        launch = 1000 * np.exp(logarithms[0])  # the same for every tiling, so the model has none
        return np.r_[np.log((predicted(seen) + launch) / seen[:, -1]), 0.05 * logarithms]

    use(fitted := today * np.exp(least_squares(residuals, np.zeros(len(today) + 1)).x[1:]))
    print(f"fitted constants: {regret(unseen):.3f}")
    for name, old, new in zip([*SHARED, "multiply_adds", "step_time"], today, fitted):
        print(f"{name:>14} {old:8.4g} {new:8.4g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["time", "fit"])
    {"time": measure, "fit": fit}[parser.parse_args().part]()
