"""PyTorch's branches, loops and numbers that depend on data, against the exported program."""

import numpy as np
import pytest
from support import assert_close

import nncomp
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.function(x, self.layer)


def exported(function):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    with torch.no_grad():
        return torch.export.export(Model(function), (torch.ones(5, 4),), dynamic_shapes=shapes)


def branches(x, layer):
    return (
        torch.cond(x[0, 0].item() > 0, layer, lambda y: y * y.shape[0], (x,)),
        torch.cond(x.shape[0] > 4, lambda y: y[:2].sin(), torch.cos, (x,)),
        torch.cond(x[0, :1] > 0, lambda y: y[y[:, 1] > 0], torch.neg, (x,)),
    )


def recurrence(x, layer):
    def step(row, state):
        return row + 1, layer(state + x[row]).tanh()

    rows = (x[:, 0] > 0).sum()
    return torch.while_loop(lambda row, _: rows > row, step, (0, x.new_zeros(4)))


def numbers(x, layer):
    count, top, flag = (x[:, 0] > 0).sum().item(), x.max().item(), (x[0, 0] > 0).item()
    return (
        *(x[:count], x[-count:], x[1 : 3 * count - 2 : 2], x[x[:, 0].argmax()]),
        *(torch.arange(count), x.new_ones(count, 2), x * ((count - 3) // 2), x * flag),
        *(x.clamp(max=top / 2), x * (1 / top), x * (count / x.shape[0]), count, top, flag),
    )


@pytest.mark.parametrize("function", [branches, recurrence, numbers])
def test_data_decides(function):
    program, random = exported(function), torch.Generator().manual_seed(0)
    module, oracle = nncomp.compile(program).load(), program.module().requires_grad_(False)
    for rows in (2, 5, 8):
        x = torch.randn(rows, 4, generator=random)
        for given in (x, -x, x.abs(), -x.abs()):
            for actual, expected in zip(module(given), oracle(given), strict=True):
                assert_close(actual, np.asarray(expected))


def test_a_branch_checks_only_if_it_is_taken():
    def scaled(x):
        factor = x[0, 1].long().item()
        torch._check(factor % 2 == 0)
        return x * factor

    graph = nncomp.load(exported(lambda x, _: torch.cond(x[0, 0] > 0, scaled, torch.neg, (x,))))

    def run(*row):
        return evaluate(graph, {"x": np.array([row, row], np.float32)})["output"][0].tolist()

    assert run(1, 2, 3, 4) == [2, 4, 6, 8]
    assert run(0, 3, 3, 4) == [0, -3, -3, -4]
    with pytest.raises(nncomp.NncompError, match="% 2"):
        run(1, 3, 3, 4)


def test_a_number_out_of_range_is_refused():
    module = nncomp.compile(exported(lambda x, _: x[x[0, 0].long()])).load()
    assert_close(module(x := torch.full((3, 4), -3.0)), x[0])
    for position, message in ((3.0, "too long"), (-4.0, "too long"), (2.0**40, "2147483647")):
        with pytest.raises(nncomp.NncompError, match=message):
            module(torch.full((3, 4), position))


def test_a_division_that_the_export_gets_wrong_is_refused():
    """PyTorch takes n // 2 // -2 for n // -4."""
    graph = nncomp.load(exported(lambda x, _: x * (x.shape[0] // 2 // -2)))
    assert (evaluate(graph, {"x": np.ones((6, 4), np.float32)})["output"] == -2).all()
    with pytest.raises(nncomp.NncompError, match="a // b // c"):
        evaluate(graph, {"x": np.ones((5, 4), np.float32)})


def test_an_unsupported_op_in_a_branch_is_named():
    program = exported(lambda x, _: torch.cond(x.sum() > 0, torch.special.airy_ai, torch.neg, (x,)))
    with pytest.raises(nncomp.NncompError, match=r"unsupported ops:\s+aten\.special_airy_ai"):
        nncomp.load(program)
