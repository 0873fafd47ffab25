"""Passes take a Graph and give a new one. Local rewrites are named rules on one engine."""

from nncomp.passes.engine import Rule, has_one_user, rewrite, rule

__all__ = ["Rule", "has_one_user", "rewrite", "rule"]
