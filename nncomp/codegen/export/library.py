"""Links a model's variants, the thread pool and `interface.c` into one shared library.

The library also holds an artifact, in a section of its own. The C code reads its weights from
there, and `load_module` opens it as it would a `.nnc` file.
"""

import os
import platform
import re
import shutil
import string
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from nncomp import files
from nncomp.codegen import link
from nncomp.codegen.container import Weights, write_container
from nncomp.codegen.export.tables import describe_tensors, format_tables
from nncomp.codegen.support import support_source
from nncomp.runtime.archive import MEMBER_ALIGNMENT
from nncomp.runtime.elf import SECTION
from nncomp.runtime.errors import ArtifactError, InputError, unknown_name
from nncomp.runtime.library import SUPPORT_VERSION

_EMBEDDED = f"""
    .section {SECTION}, "a", %progbits
    .balign {MEMBER_ALIGNMENT}
    .global nncomp_embedded
nncomp_embedded:
    .incbin "model.nnc"
"""
# Last in memory, where weights of any size come between no code and its data.
_PLACEMENT = f"SECTIONS {{ {SECTION} : {{ KEEP(*({SECTION})) }} }} INSERT AFTER .bss;"
# Each library exports this, and the dynamic linker picks one. So a program has one thread pool.
_SHARED = f"nncomp_context_create_{SUPPORT_VERSION}"
_HEADING = re.compile(rb'/\* The model "\w+", compiled by nncomp\.')  # of interface.h


def _choose_variants(manifest: Mapping[str, Any], architecture: str | None) -> list[Any]:
    variants = [x for x in manifest["variants"] if x["kind"] == "cpu"]
    if not (found := list(dict.fromkeys(x["architecture"] for x in variants))):
        raise ArtifactError("only a model compiled for a CPU can be exported")
    wanted = architecture or (platform.machine() if platform.machine() in found else found[0])
    if wanted not in found:
        raise unknown_name("variant for", wanted, found)
    variants = [x for x in variants if x["architecture"] == wanted]
    if any("object" not in x or x["support_version"] > SUPPORT_VERSION for x in variants):
        raise ArtifactError("the artifact has no code that this release can link; compile it again")
    return variants


def export_library(
    manifest: Mapping[str, Any],
    code: Mapping[str, bytes],
    weights: Weights,
    path: Path,
    name: str | None,
    architecture: str | None,
) -> Path:
    name = name or re.sub(r"[-. ]", "_", path.name.removeprefix("lib").partition(".so")[0])
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or name.lower() == "nncomp":
        raise InputError(
            f"{name!r} cannot start the names of C functions; give another as the name"
        )
    if ".so" not in path.suffixes:
        raise InputError(f"the name of a shared library ends in .so, and {path} does not")
    variants = _choose_variants(manifest, architecture)
    compiler = link.find_compiler(variants[0]["architecture"])

    def template(file: str) -> str:
        text = string.Template(resources.files(__package__).joinpath(file).read_text("ascii"))
        return text.substitute(name=name, tensors=describe_tensors(manifest))

    header, header_path = template("interface.h").encode(), path.with_name(f"{name}.h")
    files.check_own(header_path, lambda found: _HEADING.match(found.read_bytes()))
    is_new = not os.path.exists(path)
    with (
        files.replacing_together(header_path, path) as (header_file, library),
        files.scratch_folder() as folder,
    ):
        loaded = [{key: x[key] for key in x if key != "object"} for x in variants]
        members = [x[key] for x in variants for key in ("support", "code")]
        members += manifest.get("attachments", {}).values()
        with (folder / "model.nnc").open("wb") as file:
            starts = write_container(
                file,
                {**manifest, "variants": loaded},
                {member: code[member] for member in members},
                {x["weights"]: weights[x["weights"]] for x in variants},
            )
        declared = re.findall(rf"(?m)^\w.*[ *]({name}_\w+)\(", header.decode())
        exported = " ".join(f"{function};" for function in declared)
        inputs = {
            "interface.c": (template("interface.c") + template("sessions.c")).encode(),
            "support.c": support_source(),
            "embedded.s": _EMBEDDED.encode(),
            **{f"variant{number}.o": code[x["object"]] for number, x in enumerate(variants)},
        }
        others = {
            "interface.h": header,
            "tables.h": format_tables(manifest, variants, starts, code, weights).encode(),
            "exports.map": f"{{ global: {exported} {_SHARED}; local: *; }};".encode(),
            "placement.ld": _PLACEMENT.encode(),
        }
        for file_name, content in (inputs | others).items():
            (folder / file_name).write_bytes(content)
        options = "-Wl,--version-script=exports.map", "-Wl,-T,placement.ld"
        arguments = [*inputs, *link.C_FLAGS, f"-Dnncomp_context_create={_SHARED}", *options, "-lm"]
        linked = link.link_folder(compiler, folder, arguments)
        header_file.write(header)
        with files.failing_to(f"save {path}"), linked.open("rb") as source:
            shutil.copyfileobj(source, library)
            if is_new:
                os.fchmod(library.fileno(), linked.stat().st_mode)
    return header_path
