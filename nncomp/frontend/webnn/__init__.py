"""The WebNN front end: its operators, the networks made of them, and their text format."""

# Importing a module of operators registers them.
from nncomp.frontend.webnn import (  # noqa: F401
    arithmetic,
    layers,
    movement,
    recurrent,
    windows,
)
from nncomp.frontend.webnn.network import Network
from nncomp.frontend.webnn.reader import read_network

__all__ = ["Network", "read_network"]
