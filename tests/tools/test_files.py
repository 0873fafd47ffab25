"""What nncomp writes, what it leaves alone, and which files a model may reach."""

import contextlib
import os
import re
import resource
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import graph_of, onnx_model, run_python, tensor

import nncomp
from nncomp import NncompError, files, webnn
from nncomp.dumps import write_graph
from nncomp.ir import evaluate, ops
from nncomp.runtime.cpu_module import CpuFunction
from nncomp.tools import cache

MODEL = "mon modèle.onnx"
IR = """<net version="11"><layers>
<layer id="0" type="Const" version="opset1">
<data element_type="f32" shape="400" offset="0" size="1600"/><output><port id="0"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""
KINDS = "onnx", "xml", "webnn", "nnir"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def save(path, number=1):
    """The model's result for zeros is `number`. This gives the file of its weights."""
    path, data = Path(path), np.full(400, number, np.float32)
    if path.suffix == ".onnx":
        model = onnx_model("g (float[400] x) => (float[400] y) { y = Add(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, "w"))
        onnx.save(model, path, save_as_external_data=True, location="w.data")
        return path.with_name("w.data")
    if path.suffix == ".xml":
        path.write_text(IR)
        data.tofile(path.with_suffix(".bin"))
        return path.with_suffix(".bin")
    if path.suffix == ".nnir":
        write_graph(graph_of(tensor("x", 400) + ops.Constant(data)), path)
        return Path(f"{path}.npz")
    builder = webnn.MLGraphBuilder.new_uncompiled()
    builder.save({"y": builder.add(builder.input("x", [400]), builder.constant(data))}, path)
    return path.with_suffix(".safetensors")


def result(path):
    graph = nncomp.load(path)
    (y,) = evaluate(graph, {x.label: np.zeros(400, np.float32) for x in graph.inputs}).values()
    return y[0]


@contextlib.contextmanager
def full_disk(most):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_permissions_links_and_long_names(tmp_path):
    path, link, earlier = tmp_path / ("é" * 127), tmp_path / "link", os.umask(0o027)
    try:
        files.write_text(path, "new")
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    link.symlink_to(path.name)
    for mode in (0o600, 0o775):
        path.chmod(mode)
        files.write_text(link, oct(mode))
        assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (oct(mode), mode)
    assert link.is_symlink() and set(tmp_path.iterdir()) == {path, link}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_owners_and_read_only_files(tmp_path):
    script = """
        import os, sys
        from nncomp import files
        os.chdir(sys.argv[1])
        files.write_text("theirs", "new")
        os.setuid(1234)
        try:
            files.write_text("theirs", "newer")
        except files.WriteError as error:
            print(error)"""
    tmp_path.chmod(0o777)
    (path := tmp_path / "theirs").touch(0o444)
    os.chown(path, 1234, 1234)
    assert "read-only" in run_python(script, tmp_path)
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("new", 1234, 1234)


def test_streams_are_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write_text(pipe, "through")
        assert reader.read() == "through"
    with (tmp_path / "log").open("a") as log:
        for word in ("one ", "two"):
            files.write_text(f"/dev/fd/{log.fileno()}", word)
    assert (tmp_path / "log").read_text() == "one two"
    assert run_python("from nncomp import files; files.write_text('/dev/stdout', 'out')") == "out"


@pytest.mark.parametrize("kind", ["webnn", "nnir"])
def test_a_full_disk_leaves_text_and_weights_as_they_were(tmp_path, kind):
    save(path := tmp_path / f"g.{kind}")
    before = contents(tmp_path)
    with pytest.raises(NncompError, match=r"cannot save .*too large"), full_disk(1000):
        save(path, 2)
    assert contents(tmp_path) == before


def test_a_full_disk_under_the_linker(tmp_path):
    artifact = nncomp.compile(graph := graph_of(-tensor("x", 1)))
    for call in (lambda: nncomp.compile(graph), lambda: artifact.export_library(tmp_path / "a.so")):
        with pytest.raises(NncompError, match=r"temporary folder .*too large"), full_disk(100):
            call()
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["compile", "g.nnir"], "g.nnc"),
        (["export", "m.nnc"], "libm.so"),
        (["export", "m.nnc"], "m.h"),
        (["opt", "g.nnir", "-o", "h.nnir"], "h.nnir.npz"),
        (["compile", "g.nnir", "--dump", "."], "constants.npz"),
        (["compile", "g.nnir", "--dump", "."], "00-imported.nnir"),
        (["compile", "g.nnir", "--dump", "."], ".nncomp-dump.json"),
    ],
)
def test_a_name_that_was_not_given_replaces_only_nncomps_own(command, arguments, name):
    save("g.nnir")
    assert command("compile", "g.nnir", "-o", "m.nnc")[0] == 0
    with open(name, "wb") as file:
        np.savez(file, mine=[1])
    before = contents()
    assert f"{name}: a file of that name exists" in command(*arguments)[0]
    assert contents() == before
    Path(name).unlink()
    assert [command(*arguments)[0] for _ in range(2)] == [0, 0]


def test_the_default_report_and_a_tuning_cache_replace_nothing_else(command):
    Path("report.html").write_text("<title>Sales</title>")
    Path("hosts.json").write_text('{"version": 1, "cpus": {}, "disks": 2}')
    before = contents()
    assert "a file of that name exists" in command("report", MODEL)[0]
    assert "also holds 'disks'" in command("compile", MODEL, "--tuning-cache", "hosts.json")[0]
    assert contents() == before


def test_a_checkpoint_is_not_replaced_by_a_graphs_weights(tmp_path):
    for key in ("encoder.weight", "t1"):
        safetensors.numpy.save_file({key: np.ones(3)}, tmp_path / "model.safetensors")
        before = contents(tmp_path)
        with pytest.raises(NncompError, match="a file of that name exists"):
            save(tmp_path / "model.webnn")
        assert contents(tmp_path) == before
    save(tmp_path / "run.1")
    with pytest.raises(NncompError, match=r"run\.safetensors"):
        save(tmp_path / "run.2")


@pytest.mark.parametrize("kind", KINDS)
def test_no_output_replaces_a_models_files(command, kind):
    weights = save(model := f"g.{kind}")
    Path("link").symlink_to(weights)
    os.link(weights, "twin")
    Path("plugin.py").touch()
    before = contents()
    for output in (model, str(weights), "link", "twin", "plugin.py"):
        message, _ = command("compile", model, "--plugin", "plugin.py", "-o", output)
        assert "would overwrite the input" in message
    assert contents() == before


def test_no_output_replaces_the_inputs(command):
    command("compile", MODEL, "-o", "m.nnc")
    np.savez("in.npz", x=np.ones((1, 1), np.float32))
    for arguments in ("run m.nnc -o", "profile m.nnc --trace"):
        assert "would overwrite" in command(*arguments.split(), "in.npz", "--inputs", "in.npz")[0]
    for name, flag in (("ablate", "--json"), ("compare", "--json"), ("report", "-o")):
        assert "would overwrite" in command(name, MODEL, flag, "in.npz", "--inputs", "in.npz")[0]
    assert list(np.load("in.npz")) == ["x"]


def test_a_dump_removes_only_what_a_dump_wrote(tmp_path):
    save(model := tmp_path / "07-mine.nnir")
    (tmp_path / "kernels.py").write_text("mine")
    nncomp.compile(model, dump=tmp_path)
    with (edited := next(tmp_path.glob("*-fuse.nnir"))).open("a") as file:
        file.write("# a note\n")
    before = contents(tmp_path)
    with pytest.raises(NncompError, match="would overwrite the input"):
        nncomp.compile(tmp_path / "00-imported.nnir", dump=tmp_path)
    assert contents(tmp_path) == before
    nncomp.compile(model, dump=tmp_path, passes=[])
    names = {model.name, edited.name, "00-imported.nnir", "01-legalize.nnir"}
    assert {path.name for path in tmp_path.glob("*.nnir")} == names
    assert (tmp_path / "kernels.py").read_text() == "mine"


def numbered(path):
    """This rewrites text and its tensors with keys that are numbers, as version 0.1.0 had them."""
    text = path.read_text()
    if path.suffix == ".webnn":
        path.write_text(re.sub("-[0-9a-f]{32}", "", text))
        stored = safetensors.numpy.load_file(weights := path.with_suffix(".safetensors"))
        safetensors.numpy.save_file({k.split("-")[0]: x for k, x in stored.items()}, weights)
    else:
        path.write_text(re.sub("[0-9a-f]{32}", "t0", text))
        with np.load(weights := path.with_name(text.split()[2])) as stored:
            data = next(iter(stored.values()))
        np.savez(weights, t0=data)


def test_a_dump_without_a_list_is_replaced(tmp_path):
    save(model := tmp_path / "g.nnir")
    nncomp.compile(model, dump=(folder := tmp_path / "dump"))
    (folder / ".nncomp-dump.json").unlink()
    numbered(folder / "00-imported.nnir")
    shutil.copy(folder / "00-imported.nnir", folder / "50-mine.nnir")
    (folder / "kernel1.py").write_text("mine")
    nncomp.compile(model, dump=folder, passes=[])
    names = ["00-imported.nnir", "01-legalize.nnir", "50-mine.nnir"]
    assert sorted(path.name for path in folder.glob("*.nnir")) == names
    assert (folder / "kernel1.py").read_text() == "mine"


@pytest.mark.parametrize("kind", ["webnn", "nnir"])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_text_takes_no_other_models_weights(tmp_path, kind, is_numbered):
    weights = save(path := tmp_path / f"model.{kind}")
    if is_numbered:
        numbered(path)
    assert result(path) == 1
    text = path.read_text()
    save(path, 2)
    assert result(path) == 2
    path.write_text(text)
    with pytest.raises(NncompError, match=f"{weights.name}.* belongs? to another"):
        result(path)


def test_text_without_its_weights_does_not_take_those_of_model_webnn(tmp_path):
    for number, name in enumerate(("model.webnn", "tuned.webnn")):
        weights = save(tmp_path / name, number)
        numbered(tmp_path / name)
    weights.unlink()
    with pytest.raises(NncompError, match=r"belongs to model\.webnn"):
        result(tmp_path / "tuned.webnn")
    weights.symlink_to("model.safetensors")
    assert result(tmp_path / "tuned.webnn") == 0


@pytest.mark.parametrize("kind", ["webnn", "nnir"])
def test_damaged_weights_never_change_a_result(tmp_path, kind):
    whole = (weights := save(path := tmp_path / f"g.{kind}")).read_bytes()
    refused = 0
    for at in (*range(250), 900, *range(-120, 0)):
        data = bytearray(whole)
        data[at] ^= 1 << at % 8
        weights.write_bytes(data)
        try:
            (constant,) = (x for x in nncomp.load(path).values if isinstance(x, ops.Constant))
            assert (constant.data == 1).all()
        except NncompError:
            refused += 1
    assert refused > 200


def test_a_tilde_is_the_home_folder(command, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    assert command("compile", MODEL, "--dump=~/d", "--output=~/m.nnc")[0] == 0
    assert command("export", "~/m.nnc")[0] == 0
    nncomp.compile(graph := graph_of(-tensor("x", 1)), dump="~/e").save("~/n.nnc")
    save("~/g.webnn")
    assert result("~/g.webnn") == 1
    monkeypatch.setenv("NNCOMP_CACHE_DIR", "~/c")
    cache.load_compiled(graph, nncomp.cpu())
    monkeypatch.delenv("NNCOMP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/x")
    cache.load_compiled(graph, nncomp.cpu())
    assert {"d", "e", "c", "x", "m.h", "n.nnc"} < {path.name for path in home.iterdir()}
    assert os.listdir() == [MODEL]


def test_an_interrupted_run_ends_without_a_traceback(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command("compile", MODEL, "-o", "m.nnc")
    monkeypatch.setattr(CpuFunction, "run", interrupt)
    assert command("run", "m.nnc", "-o", "out.npz")[0] == 130
    assert not Path("out.npz").exists()


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def cached(hub, name, kind, shared):
    """This lays a model out as huggingface_hub does. The files at `shared` go to its store."""
    (snapshot := hub / f"models--{name}/snapshots/abc/sub").mkdir(parents=True)
    (blobs := hub / f"models--{name}/blobs").mkdir()
    paths = (model := snapshot / f"model.{kind}"), save(model)
    for number, path in enumerate(paths):
        link(path, blob := path.rename(blobs / f"etag{number}"))
        if number in shared:
            (folder := hub / f"blobs/0{number}").mkdir(parents=True, exist_ok=True)
            link(blob, blob.rename(folder / name))
            (hub / "blobs/.huggingface-shared-blobs").write_text("1\n")
    return paths


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shared", [(), (1,), (0, 1)])
def test_weights_in_a_download_cache(tmp_path, kind, shared):
    model, weights = cached(tmp_path / "hub", "mine", kind, shared)
    _, others = cached(tmp_path / "hub", "other", kind, shared)
    assert result(model) == 1
    for path in (model, weights):
        link(tmp_path / "project" / path.name, path)
    assert result(tmp_path / "project" / model.name) == 1
    for target in (others, others.resolve(), shutil.copy(weights, tmp_path / "secret")):
        link(weights, target)
        with pytest.raises(NncompError, match="outside the model's folder"):
            result(model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_link_in_a_models_folder_leads_nowhere_else(tmp_path, kind):
    (folder := tmp_path / "model").mkdir()
    weights = save(model := folder / f"g.{kind}")
    link(weights, weights.rename(tmp_path / "secret"))
    with pytest.raises(NncompError, match="outside the model's folder"):
        result(model)
    link(weights, weights)
    with pytest.raises(NncompError):
        result(model)
