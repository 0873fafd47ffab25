"""Weights that torchao has quantised stay small."""

import pytest
from support import assert_close, lowered

import nncomp

torch = pytest.importorskip("torch")
ao = pytest.importorskip("torchao.quantization")

INT4 = {"weight_dtype": torch.int4, "granularity": ao.PerGroup(32)}


@pytest.mark.parametrize(
    ("config", "bytes_each"),
    [
        (ao.Int8WeightOnlyConfig(), 1.2),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64)), 1.2),
        (ao.IntxWeightOnlyConfig(**INT4, mapping_type=ao.MappingType.ASYMMETRIC), 0.8),
    ],
    ids=["int8", "int8 in blocks", "int4"],
)
def test_a_linear_layer(config, bytes_each):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(256, 320).eval(), torch.randn(2, 3, 256)
    ao.quantize_(model, config)
    graph = nncomp.load(model, example_inputs=(x,))
    assert sum(data.nbytes for data in lowered(graph).weights) < bytes_each * 256 * 320
    assert_close(nncomp.compile(graph).load()(x), model(x).detach().numpy())


def test_an_embedding():
    model, x = torch.nn.Embedding(320, 256).eval(), torch.tensor([[3, 319], [0, 3]])
    ao.quantize_(model, ao.IntxWeightOnlyConfig(**INT4), lambda *_: True)
    graph = nncomp.load(model, example_inputs=(x,))
    assert sum(data.nbytes for data in lowered(graph).weights) < 1.2 * 256 * 320
    assert_close(nncomp.compile(graph).load()(x), model(x).detach().numpy())
