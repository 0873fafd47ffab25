import gc
import os
import re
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


@pytest.fixture(autouse=True, scope="module")
def module_cache_folder(tmp_path_factory):
    """Wider fixtures compile too, some with a patched code generator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNCOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path_factory):
    """No test sees what another has compiled."""
    monkeypatch.setenv("NNCOMP_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def pytest_collection_finish():
    """Collections that walk through all of PyTorch's objects would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        type=int,
        choices=[75, 80, 90],
        help="run the PTX of the `gpu` tests in the emulator, as a card of this capability",
    )
    parser.addoption(
        "--complete",
        action="store_true",
        help="fail if a test skips for want of anything but hardware or outside test data",
    )


MAY_BE_MISSING = re.compile(
    r"GPU|a card|tensor cores|AMX|AVX|VNNI|two cores|needs x86-64$|x86-64 CPU|beside the project"
)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("complete") and reporter:
        for report in reporter.stats.get("skipped", ()):
            if not MAY_BE_MISSING.search(reason := report.longrepr[-1]):
                reporter.write_line(f"\n{report.nodeid} may not skip: {reason}")
                session.exitstatus = pytest.ExitCode.TESTS_FAILED


def stand_in(patch, emulated):
    pytest.importorskip("numba_cuda", reason="needs nncomp's `cuda` extra")
    from fake_driver import installed

    return installed(patch, emulated)


@pytest.fixture
def fake_driver(monkeypatch):
    with stand_in(monkeypatch, emulated=False) as fake:
        yield fake


@pytest.fixture
def emulated_gpu(monkeypatch):
    with stand_in(monkeypatch, emulated=True) as fake:
        yield fake


@pytest.fixture
def hardware():
    """For what no emulator can stand in for."""
    if not runtime.cuda().exist:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def real_gpu(request):
    if number := request.config.getoption("emulate"):
        request.getfixturevalue("emulated_gpu").capability = divmod(number, 10)
    else:
        request.getfixturevalue("hardware")


@pytest.fixture(params=["fake_driver", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def any_gpu(request):
    """The test runs in the simulator, and again on a card if there is one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def unit(request, any_gpu):
    """The options that make products run on this kind of hardware."""
    precision, _, cores = request.param.partition(" ")
    if any_gpu and cores == "wgmma":
        any_gpu.capability = (9, 0)
    capability = driver.card(0).capability
    if cores == "wgmma" and capability != (9, 0):
        pytest.skip("needs a card with wgmma")
    if precision == "bfloat16" and capability < (8, 0):
        pytest.skip("needs tensor cores for bfloat16")
    target = "cuda:sm_90" if cores == "mma" and capability == (9, 0) else "cuda"
    return {"target": target, "precision": precision}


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
