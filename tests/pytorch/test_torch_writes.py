"""Writes in place give what the module gives, also where PyTorch's own decomposition does not."""

import pytest
from support import assert_close
from torch_models import module_of

import nncomp
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")
F = torch.nn.functional
X = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))


def check(function):
    results = evaluate(nncomp.load(module_of(function), example_inputs=X.clone()), {"x": X.numpy()})
    for actual, expected in zip(results.values(), function(X.clone()), strict=True):
        assert_close(actual, expected)
    results = torch.compile(function, backend="nncomp")(X.clone())
    torch.testing.assert_close(results, function(X.clone()))


def test_a_write_reaches_every_tensor_that_shares_the_memory():
    def function(x):
        wholes = [x + number for number in range(8)]
        views = (
            F.dropout(wholes[0], training=False),
            F.dropout1d(wholes[1], 0.0),
            F.alpha_dropout(wholes[2])[1],
            wholes[3].conj_physical(),
            wholes[4].unsafe_chunk(2)[1],
            wholes[5].unsafe_split_with_sizes([1, 3], 1)[0],
            wholes[6].unfold(2, 4, 4)[..., 1],
            wholes[7].unfold(-2, 1, 3),
        )
        for whole, view in zip(wholes, views):
            view.mul_(-2), whole.add_(1)
        return *wholes, *views

    check(function)


def test_an_input_may_change_by_way_of_a_dropout():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            y = F.dropout(x, training=False).relu_()
        return (x + y,)

    check(function)


def test_the_given_export_is_left_as_it_was():
    model = module_of(lambda x: F.dropout(x, training=False).relu_())
    program = torch.export.export(model, (X.clone(),))
    before = str(program.graph)
    nncomp.load(program)
    assert str(program.graph) == before


@pytest.mark.parametrize(("size", "step"), [(2, 3), (3, 2)])
def test_a_write_through_windows_with_gaps_or_overlaps_is_refused(size, step):
    def function(x):
        windows = (y := x + 1).unfold(2, size, step)
        with torch.autocast("cpu", enabled=False):
            windows.fill_(5)
        return y

    with pytest.raises(nncomp.NncompError, match=r"unfold.*mutated"):
        nncomp.load(module_of(function), example_inputs=X)


def test_a_copy_of_any_windows_may_be_written_at_any_size():
    def function(x):
        pairs = [(2, 3), (3, 3), (3, 2), (1, 2)]
        return [(x + 1).unfold(-1, size, step).contiguous().neg_() for size, step in pairs]

    shapes = [{1: torch.export.Dim.AUTO}]
    graph = nncomp.load(
        module_of(function), example_inputs=torch.ones(2, 14), dynamic_shapes=shapes
    )
    for length in (8, 9, 10):
        x = torch.arange(2.0 * length).reshape(2, length)
        results = evaluate(graph, {"x": x.numpy()})
        for actual, expected in zip(results.values(), function(x), strict=True):
            assert_close(actual, expected)


def test_slices_are_assigned_at_any_size():
    def function(x):
        y = x + 1
        y[:, 1:], y[-1:] = x[:, :-1], 3
        y[:2, ::2], y[:, :2] = 5, y[:, :1] * 2
        return F.pad(y[None], (2, -1, 1, 2), "circular")

    options = {"example_inputs": torch.ones(5, 9), "dynamic_shapes": [[torch.export.Dim.AUTO] * 2]}
    module = nncomp.compile(module_of(function), **options).load()
    for rows, columns in ((2, 19), (7, 4)):
        x = torch.arange(float(rows * columns)).reshape(rows, columns)
        assert_close(module(x), function(x))
