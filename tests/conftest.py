import functools
import os
import sys

import onnx
import pytest
from hypothesis import HealthCheck, settings
from support import onnx_model

from nncomp import runtime
from nncomp.cli import main
from nncomp.runtime.gpu import driver

# Seeded by default. NNCOMP_EXAMPLES=1000 searches further, with new examples each time.
examples = os.environ.get("NNCOMP_EXAMPLES")
settings.register_profile(
    "nncomp",
    max_examples=int(examples or 8),
    derandomize=not examples,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("nncomp")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path_factory):
    """No test sees what another has compiled."""
    monkeypatch.setenv("NNCOMP_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def fake_driver(monkeypatch):
    """A simulated card as cuda:0. Its attributes may be changed until its first use."""
    pytest.importorskip("numba_cuda", reason="needs nncomp's `cuda` extra")
    import fake_driver

    from nncomp.codegen.cuda import machine

    fake = fake_driver.FakeDriver()
    monkeypatch.setattr(driver, "_open_library", lambda: fake)
    monkeypatch.setattr(driver, "driver", functools.cache(driver.Driver))
    monkeypatch.setattr(driver, "card", functools.cache(driver.card.__wrapped__))
    monkeypatch.setattr(machine, "compile_function", fake_driver.compile_function)
    yield fake
    if fake.faults:
        raise fake.faults[0]


@pytest.fixture
def real_gpu():
    if not runtime.cuda().exist:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["fake_driver", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def any_gpu(request):
    """The test runs in the simulator, and again on a card if there is one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs in a folder that holds a model, and gives the exit status and the output."""
    monkeypatch.chdir(tmp_path)
    model = onnx_model("g (float[n, m] x) => (float[n, m] file) { file = Relu(x) }")
    onnx.save(model, "mon modèle.onnx")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nncomp", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run
