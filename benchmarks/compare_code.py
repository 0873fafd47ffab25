"""Show whether two commits generate the same code, for every target.

    python benchmarks/compare_code.py BEFORE [AFTER] [--targets TEXT] [--models FILE ...]

Each side is a commit or a checkout's folder, and AFTER is this checkout by default. The exit status
is 1 unless every artifact has the same bytes. Where one differs, the line says which members do,
and whether the kernel IR does, with the kernels' names left aside. With --keep, both sides' dumps
stay there to be diffed. A GPU's kernels are compared as source unless --assemble is given, which
takes seconds for each.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADING = '<ir_version: 9, opset_import: ["" : 19]>'
# Inputs whose names start with w become seeded weights.
MODELS = {
    "int8": """g (uint8[n, 64] x, int8[64, 48] w, int64[k] at) => (int32[k, 48] y) {
        product = MatMulInteger(x, w)
        y = Gather(product, at)
    }""",
    "scan": """g (float[n, 4, 16] x, float[4, 16] h, float[16, 16] w) => (float[4, 16] y) {
        y = Scan <num_scan_inputs = 1, body = b (float[4,16] s, float[4,16] r) => (float[4,16] t) {
            p = MatMul(s, w)
            q = Add(p, r)
            t = Tanh(q)
        }> (h, x)
    }""",
}


def parsed(text):
    import numpy as np
    import onnx

    model, random = onnx.parser.parse_model(HEADING + text), np.random.default_rng(0)
    for given in [x for x in model.graph.input if x.name.startswith("w")]:
        kind = given.type.tensor_type
        data = random.integers(-100, 100, [x.dim_value for x in kind.shape.dim])
        data = data.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, given.name))
        model.graph.input.remove(given)
    return model


def settings():
    """Each target, and each with its extensions and a narrow precision."""
    from nncomp.targets import GPUS, TARGETS

    for target in TARGETS:
        yield target.name, "float32"
        without_amx = [x for x in target.extensions if not x.startswith("amx")]
        for extensions in dict.fromkeys(filter(None, (target.extensions, tuple(without_amx)))):
            yield "+".join((target.name, *extensions)), "bfloat16"
    yield from ((name, precision) for name in GPUS for precision in ("float32", "float16"))


def without_names(text):
    numbers = {}
    pattern = r"kernel(\d+|_[0-9a-f]{16})"
    return re.sub(pattern, lambda x: f"kernel{numbers.setdefault(x[0], len(numbers))}", text)


def describe(path, dump):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    parts = {"all": path.read_bytes()}
    for name, content in members.items():
        if name.endswith(".py"):  # each function is called by its own name
            name, content = "GPU source", without_names(content.decode()).encode()
        name = without_names(name.rpartition("/")[2])
        parts[name] = parts.get(name, b"") + content
    parts["kernel IR"] = without_names((dump / "kernels.txt").read_text()).encode()
    return {name: hashlib.sha256(content).hexdigest() for name, content in parts.items()}


def compile_all(folder, args):
    """Runs in a process of its own, which imports one side's nncomp."""
    import nncomp
    from nncomp import examples

    assert Path(nncomp.__file__).is_relative_to(os.environ["PYTHONPATH"]), nncomp.__file__
    models = {"cnn": examples.small_cnn(), "transformer": examples.small_transformer(1)}
    models |= {name: parsed(text) for name, text in MODELS.items()}
    if args.models:
        models = {f"{n}-{Path(x).stem}": x for n, x in enumerate(args.models)}
    results = {}
    for target, precision in (x for x in settings() if re.search(args.targets, x[0])):
        if target.startswith("cuda") and not args.assemble:
            from nncomp.codegen.cuda import machine

            machine.compile_function = lambda *_: machine.Compiled("", b"", "")
        for name, model in models.items():
            dump = folder / (case := f"{name} {target} {precision}").replace(" ", "_")
            try:
                nncomp.compile(model, target, precision=precision, dump=dump).save(dump / "a.nnc")
                results[case] = describe(dump / "a.nnc", dump)
            except nncomp.NncompError as error:
                results[case] = dict.fromkeys(("all", "refusal"), str(error))
    (folder / "results.json").write_text(json.dumps(results))


def results_of(side, folder):
    folder.mkdir(parents=True)
    if not (checkout := Path(side).resolve()).joinpath("nncomp").is_dir():
        files = subprocess.check_output(["git", "archive", side, "nncomp"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=files, cwd=(checkout := folder), check=True)
    environment = os.environ | {"PYTHONPATH": str(checkout), "NNCOMP_CACHE_BYTES": "0"}
    command = [sys.executable, __file__, *sys.argv[1:], "--side", folder]
    subprocess.run(command, env=environment, check=True)
    return json.loads((folder / "results.json").read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("before")
    parser.add_argument("after", nargs="?", default=ROOT)
    parser.add_argument("--targets", default="", help="a regular expression for their names")
    parser.add_argument("--models", nargs="+", help="in place of the four small ones")
    parser.add_argument("--assemble", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder")
    parser.add_argument("--side", type=Path, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).side:
        return compile_all(args.side, args)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        before = results_of(args.before, folder / "before")
        after = results_of(args.after, folder / "after")
    same = 0
    for case in before | after:
        old, new = before.get(case, {}), after.get(case, {})
        changed = [x for x in old | new if x != "all" and old.get(x) != new.get(x)]
        if old == new:
            same += 1
        else:
            print(f"{case}: {', '.join(changed) or 'only names'}")
    refused = sum("refusal" in x for x in after.values())
    print(f"{same} of {len(before | after)} are the same, with {refused} refusals among all")
    return 0 if 0 < same == len(before | after) else 1


if __name__ == "__main__":
    sys.exit(main())
