"""Passes take a Graph and give a new one. docs/research.md shows how to write them."""

from nncomp.passes.default import default_pipeline
from nncomp.passes.engine import Firing, Rule, has_one_user, rewrite, rule
from nncomp.passes.extensions import fusion_rule, layout_rule, schedule
from nncomp.passes.pipeline import Pass, PassRun, Pipeline, graph_pass
from nncomp.passes.settings import current_settings, current_target

__all__ = [
    "Firing",
    "Pass",
    "PassRun",
    "Pipeline",
    "Rule",
    "current_settings",
    "current_target",
    "default_pipeline",
    "fusion_rule",
    "graph_pass",
    "has_one_user",
    "layout_rule",
    "rewrite",
    "rule",
    "schedule",
]
