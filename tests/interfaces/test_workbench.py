"""Dumps, bisection, measurements and the report, mostly from the command line."""

import json
import shutil
from pathlib import Path

import pytest
from support import assert_close, graph_of, random_array, tensor, weights

import nncomp
from nncomp import NncompError, workbench
from nncomp.dumps import write_graph
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import Graph, evaluate, ops, parse_graph
from nncomp.passes import default_pipeline, schedule
from nncomp.workbench.repeats import Repeat, find_repeats

TEXT = """version(1)
x = Input('x', 'float32', (4, 16))
a = Neg(Neg(x), name='fine')
b = Neg(Abs(a), name='guilty')
output('y', Tanh(Neg(Neg(b))))
"""
PLUGIN = """
from nncomp.ir import ops
from nncomp.passes import rule

@rule(ops.Neg)
def cancel(node):
    return node.x.x if isinstance(node.x, %s) else None
"""


@pytest.fixture
def files(command):
    Path("g.nnir").write_text(TEXT)
    Path("right.py").write_text(PLUGIN % "ops.Neg")
    Path("wrong.py").write_text(PLUGIN % "(ops.Neg, ops.Abs)")


def test_opt_is_text_in_and_text_out(command, files):
    status, text = command("opt", "g.nnir", "--plugin", "right.py", "--passes", "cancel, simplify")
    assert (status, [x.op for x in parse_graph(text).values]) == (
        0,
        ["Input", "Abs", "Neg", "Tanh"],
    )
    assert "did you mean 'simplify'" in command("opt", "g.nnir", "--passes", "simplfy")[0]
    Path("g.nnir").write_text(TEXT.replace("Abs(a)", "Abs(a"))
    assert "g.nnir: line 4, column 8: '(' was never closed" in command("opt", "g.nnir")[0]
    Path("right.py").write_text("import math\nmath.nothing")
    assert "right.py, line 2: AttributeError" in command("opt", "g.nnir", "--plugin", "right.py")[0]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_dump_loads_again(command, precision):
    graph = graph_of(ops.Tanh(tensor("x", 4, 32) @ weights(32, 8), name="squash"))
    write_graph(graph, Path("g.nnir"))
    Path("out").mkdir()
    Path("out/notes.txt").touch()
    assert command("compile", "g.nnir", "--dump", "out", "--passes", "fuse")[0] == 0
    assert command("compile", "g.nnir", "--dump", "out", "--precision", precision)[0] == 0
    dumps, inputs = sorted(Path("out").glob("*.nnir")), {"x": random_array((4, 32))}
    assert [path.stem[3:] for path in dumps] == ["imported", *default_pipeline().names, "legalize"]
    for path in dumps:
        assert "name='squash'" in path.read_text() and path.stat().st_size < 3000
        assert_close(evaluate(nncomp.load(path), inputs)["y0"], evaluate(graph, inputs)["y0"], 1e-1)
    assert_close(
        nncomp.compile(dumps[-1], passes=[]).load()(**inputs),
        nncomp.load_module("g.nnc")(**inputs),
        0,
    )
    for name, word in {
        "kernels.txt": "def kernel_",
        "model.ll": "define",
        "model.s": "nncomp_run:",
    }.items():
        assert word in Path("out", name).read_text()
    assert Path("out/notes.txt").exists()
    Path("out/constants.npz").unlink()
    assert "cannot read out/constants.npz" in command("opt", "out/00-imported.nnir")[0]


def test_bisection_names_the_firing(command, files):
    assert command("verify", "g.nnir", "--plugin", "right.py", "--bisect")[0] == 0
    assert "--bisect finds the cause" in command("verify", "g.nnir", "--plugin", "wrong.py")[0]
    message = command("verify", "g.nnir", "--plugin", "wrong.py", "--bisect")[0]
    assert "pass cancel changed the results" in message
    assert "firing 2 of 3: rule cancel on <node 'guilty'" in message


def test_the_hook_names_a_pass_without_rules():
    def doubles(graph):
        return graph.with_outputs({name: y * 2 for name, y in graph.outputs.items()})

    hooks = [workbench.CheckResults()]
    nncomp.compile(graph_of(tensor("other", 2) + 1), hooks=hooks)
    with pytest.raises(workbench.WrongResult, match="pass doubles changed") as caught:
        nncomp.compile(small_cnn(), passes=default_pipeline().extended(doubles), hooks=hooks)
    assert caught.value.firing is None


class Shifted(ops.Scheduled, ops.Softmax):
    """Its kernel is right only for rows of one element."""

    def emit(self, kernel):
        with kernel.parallel(self.shape, 0) as index:
            kernel.store(index, kernel.load(self.x, index) * 0 + 1)


def test_bisection_finds_a_schedule_that_only_its_kernel_betrays():
    x = tensor("x", 3, 1)
    graph = graph_of(ops.Softmax(ops.Softmax(x, 1) + x, 0, name="tall"))
    mine = schedule(ops.Softmax)(lambda node, _: Shifted(node.x, node.axis))
    found = workbench.bisect(graph, default_pipeline().extended(mine))
    assert (found.pass_name, found.firing.node.name) == ("select_schedules", "tall")


def test_ablate_and_compare(command, files):
    status, table = command("ablate", "g.nnir", "--seconds", "0", "--json", "out.json")
    rows = {row["name"]: row for row in json.loads(Path("out.json").read_text())}
    assert status == 0 and all(name in table for name in rows)
    assert len(rows) == len(default_pipeline()) + 1
    assert [name for name, row in rows.items() if not row["same_code"]] == ["without fuse"]
    base, unfused = rows["all passes"], rows["without fuse"]
    assert (base["kernels"], base["arena_bytes"], unfused["kernels"]) == (1, 0, 7)
    assert (unfused["arena_bytes"], unfused["error"]) == (512, 0)
    assert unfused["interval"][0] < unfused["ratio"] < unfused["interval"][1]
    command("compare", "g.nnir", "--plugin", "wrong.py", "--seconds", "0", "--json", "out.json")
    _, changed = json.loads(Path("out.json").read_text())
    assert changed["firings"] == {"cancel": 3} and changed["error"] > 0.1


def test_repeats_need_the_same_wiring():
    kinds, chain = "x" + "ab" * 4, [[], *([at] for at in range(8))]
    assert find_repeats(kinds, chain) == [Repeat(1, 2, 4)]
    assert find_repeats(kinds, [*chain[:5], [1], *chain[6:]]) != [Repeat(1, 2, 4)]


def test_a_graph_draws_itself_with_its_layers_folded():
    pytest.importorskip("pygraphviz", reason="needs nncomp's `report` extra")
    few, many = (small_transformer(layers)._repr_svg_() for layers in (3, 12))
    assert few.count('class="node"') == many.count('class="node"') > 10


def test_the_report_in_a_browser(command, tmp_path):
    pytest.importorskip("pygraphviz", reason="needs nncomp's `report` extra")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    name = '</svg><script>document.title=1</script>&amp;\\N"$\\x$'
    y = x = ops.Input(name, "float32", (1, 8, 6, 6))
    for _ in range(6):
        y = ops.Tanh(ops.Conv(y, weights(8, 8, 1, 1), (1, 1), (1, 1), (0, 0), (0, 0), name=name))
    write_graph(Graph([x], {name: y}), Path("<b>.nnir"))
    assert command("report", "<b>.nnir", "-o", "page.html")[0] == 0
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert (len(requests), page.locator("script, b").count()) == (1, 0)
        assert page.inner_text("h1") == "<b>.nnir"
        before, after = (
            x.locator("text").all_text_contents() for x in page.locator(".frame").all()
        )
        assert {f"input {name}", f"output {name}", "x 6"} <= set(before)
        assert {"TiledMatMul + Tanh", "layout [0, 2, 3, 1]"} <= set(after)
        assert all(x.bounding_box()["height"] > 100 for x in page.locator(".plot svg").all())
        assert page.locator(".plot svg").count() == 2
        assert "direct_conv" in page.inner_text("#passes")
        page.locator("summary").first.click()
        assert page.locator("pre").first.inner_text().startswith("def kernel")


def test_inputs_that_the_model_refuses_blame_no_pass():
    graph = graph_of(ops.Gather(weights(3), tensor("i", 1, dtype="int64"), 0) * 1)
    with pytest.raises(NncompError, match=r"^[^:]*: index 9 is out of range"):
        workbench.bisect(graph, inputs={"i": [9]})
