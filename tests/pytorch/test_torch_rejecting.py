"""An artifact rejects the data that eager PyTorch rejects, and takes the rest."""

import pytest
from support import assert_close
from torch_models import module_of

import nncomp
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")
F = torch.nn.functional
TABLE = torch.arange(15.0).reshape(5, 3)
INDICES = [[1, 2], [4, 0], [1, -1], [1, 5], [1, -6], [1, -100]]


def rejections(function, samples, compiled=False):
    """It compares each sample, and gives the messages."""
    samples, messages = list(map(torch.tensor, samples)), []
    graph = nncomp.load(module_of(function), example_inputs=samples[0])
    run = (
        nncomp.compile(graph).load() if compiled else lambda x: evaluate(graph, {"x": x})["output"]
    )
    for x in samples:
        try:
            expected = function(x)
        except (ArithmeticError, IndexError, RuntimeError, ValueError):
            with pytest.raises(nncomp.NncompError) as caught:
                run(x)
            messages.append(str(caught.value))
        else:
            assert_close(run(x), expected)
    assert messages
    return messages


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.one_hot(x, 5),
        lambda x: F.embedding(x, TABLE)[0],
        lambda x: F.embedding_bag(x[None], TABLE),
        lambda x: F.cross_entropy(TABLE.T[:2], x),
        lambda x: TABLE.gather(0, x[:, None].expand(2, 3))[:1],
        lambda x: TABLE[:, 0].gather(0, x.repeat(600)) + 1,
        lambda x: (TABLE[:, 0].gather(0, x.repeat(600)) + 1)[:1],
        lambda x: TABLE[:, 0][x.repeat(600)],
        lambda x: TABLE.scatter(0, x[:, None], 7.0),
        lambda x: TABLE.scatter_reduce(0, x[:, None], TABLE, "amax"),
        lambda x: TABLE.index_add(0, x, TABLE[:2]),
        lambda x: TABLE.clone().index_copy_(0, x, TABLE[:2]),
        lambda x: TABLE.index_fill(0, x, 2),
        lambda x: TABLE.T[x[:1] % 2, x][0],
        lambda x: TABLE[:, 0].take(x),
        lambda x: F.max_unpool1d(TABLE[:1, :2], x[None], 2, output_size=[5]),
        lambda x: (TABLE.index_select(0, x).sum() + 1, x * 2)[1],
        lambda x: torch.zeros_like(TABLE[x]),
    ],
)
def test_indices(function):
    rejections(function, INDICES, compiled=True)


def checked(x):
    torch._check((first := x[0].item()) == 3)
    torch._check((x[1] / 4).item() < 0.6)
    torch._check((x > 0).all().item())
    return x * first


def counted(x):
    torch._check(x.nonzero().shape[0] != 1)
    return x


@pytest.mark.parametrize(
    "function",
    [
        checked,
        counted,
        lambda x: x[x > 2].max(),
        lambda x: (6 // x)[0],
        lambda x: (6 % x, x + 1)[1],
        lambda x: x * (1 / x[1].item()),
        lambda x: x * (1 / x[1].float().item()),
        lambda x: x * (7 // x[1].item()),
        lambda x: x * (7 % x[1].item()),
        lambda x: x * x[1].float().item() ** -1.0,
        lambda x: x * torch.sym_sqrt(x[1].float().item()),
        lambda x: F.binary_cross_entropy(x / 3.5, torch.ones(2)),
        lambda x: x.masked_scatter(x > 2, x[:1]),
    ],
)
def test_numbers(function):
    rejections(function, [[3, 2], [3, 0], [2, 2], [3, 4], [3, -1]])


@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (lambda x: x.sum() * (1 / (x.shape[0] - 3)), 3, "division by zero"),
        (lambda x: x.argmax(0), 0, "empty axis"),
        (lambda x: F.pad(x[None], (1, 0), "reflect"), 1, "reflection"),
    ],
)
def test_sizes(function, size, message):
    model = module_of(function)
    graph = nncomp.load(model, example_inputs=torch.ones(5), shapes={"x": ("n",)})
    assert_close(evaluate(graph, {"x": torch.ones(4)})["output"], model(torch.ones(4)))
    with pytest.raises(nncomp.NncompError, match=message):
        evaluate(graph, {"x": torch.ones(size)})


def asserted(x):
    torch._assert_async(x[1] > 0, "a count is not positive")
    return x + 1


@pytest.mark.parametrize("is_read", [True, False])
def test_a_branch_asserts_only_if_it_is_taken_and_names_its_line(is_read):
    def function(x):
        y = torch.cond(x[0] > 0, asserted, torch.neg, (x,))
        return y if is_read else x * 2

    (message,) = rejections(function, [[1, 1], [0, 0], [1, 0]], compiled=True)
    line = module_of(function).forward.__code__.co_firstlineno + 1
    assert message.endswith(f"a count is not positive, at test_torch.py:{line}")


def test_a_check_needs_no_size_that_depends_on_data():
    """So a GPU takes it."""
    graph = nncomp.load(module_of(checked), example_inputs=torch.tensor([3, 2]))
    assert graph.binds
    assert not any(bind.gives_size for bind in graph.binds)
