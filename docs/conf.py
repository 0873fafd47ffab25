"""Builds the site from the repository's Markdown: sphinx-build -W -c docs . build/site"""

import dataclasses
import importlib
import inspect
import re
import shutil
import textwrap

import click

import nncomp
from nncomp.cli.app import app as commands
from nncomp.ir import Value, ops

SECTIONS = {
    "Start": "start",
    "Guides": "usage shapes quantization tasks pytorch sessions control-flow gpu deployment "
    "profiling webnn wasi-nn",
    "Extending": "research",
    "Internals": "walkthrough architecture kernels paired-products glossary",
    "Reference": "api ops commands targets operators limits artifact-format",
    "Project": "performance ../CHANGELOG ../CONTRIBUTING",
}
MODULES = "runtime tasks ir passes workbench webnn wasi_nn ray"
MEMBERS = ":members:\n   :undoc-members:\n   :inherited-members: BaseException, int, list, tuple"

project, release, root_doc = "nncomp", nncomp.__version__, "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order, autodoc_typehints = "bysource", "none"
html_theme, html_title = "furo", f"nncomp {release}"
html_show_copyright = html_copy_source = False


def _section(title, directive, text):
    return f"\n## {title}\n\n```{directive}\n{text}\n```\n"


def _module(module, names=(), options=MEMBERS):
    found = importlib.import_module(module)
    lines = [f".. automodule:: {module}"]
    for name in names or found.__all__:
        if inspect.isfunction(item := getattr(found, name)) and item.__name__ == name:
            lines.append(f".. autofunction:: {module}.{name}")
        elif inspect.isclass(item) and item.__name__ == name:  # and not an alias
            lines.append(f".. autoclass:: {module}.{name}\n   {options}")
    return _section(module, "{eval-rst}", "\n\n".join(lines))


def _contents():
    for caption, pages in SECTIONS.items():
        entries = "\n".join(f"docs/{page}" for page in pages.split())
        yield f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def _api():
    yield _module("nncomp", ["compile", "load", "Artifact", "profile", "custom_op"])
    yield from (_module(f"nncomp.{name}") for name in MODULES.split())


def _ops():
    yield _module("nncomp.ir.ops", dir(ops), ":show-inheritance:")


def _help():
    parent = click.Context(commands, info_name="nncomp", terminal_width=80, show_default=True)
    for name in commands.list_commands(parent):
        command = commands.get_command(parent, name)
        text = command.get_help(click.Context(command, parent, name))
        yield _section(f"nncomp {name}", "text", text)


def _add_generated(_, page, source):
    """What only the site has is added here, so that the pages stay plain Markdown."""
    parts = {"README": _contents, "docs/api": _api, "docs/ops": _ops, "docs/commands": _help}
    source[0] += "".join(parts.get(page, tuple)())


def _as_definitions(*event):
    """A docstring describes an argument as "name: text", with further lines indented."""
    lines = event[-1]
    text = re.sub(
        r"^(\w+(?:, \w+)*): (.*(?:\n    .*)*)",
        lambda x: f"\n{x[1]}\n" + textwrap.indent(" ".join(x[2].split()), "    "),
        "\n".join(lines),
        flags=re.MULTILINE,
    )
    lines[:] = re.sub(r"\.\n\n(?=    \S)", ".\n\n::\n\n", text).split("\n")


def _plain_signature(_, kind, name, item, options, signature, result):
    """An op's fields, without the name that every value may be given."""
    if inspect.isclass(item) and issubclass(item, Value):
        fields = (x for x in dataclasses.fields(item) if x.init and not x.kw_only)
        shown = (
            x.name + ("" if x.default is dataclasses.MISSING else f"={x.default!r}") for x in fields
        )
        return f"({', '.join(shown)})", None
    return signature, result


def _add_index(site, error):
    if not error:
        shutil.copy(site.outdir / "README.html", site.outdir / "index.html")


def setup(site):
    site.connect("source-read", _add_generated)
    site.connect("autodoc-process-docstring", _as_definitions, priority=100)
    site.connect("autodoc-process-signature", _plain_signature)
    site.connect("build-finished", _add_index)
