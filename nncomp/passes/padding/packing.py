"""Finds the region that can run on packed tokens, and its exits.

Each value may get two forms. Its packed one is right for the tokens that are kept. Its plain one is
right everywhere: either nothing before it is packed attention, or it lies behind an exit, which is
an op that reads only some tokens. Those are then kept. The outputs need plain forms.
"""

from collections.abc import Hashable
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.ops.packed import in_spans, packed, unpacked
from nncomp.ir.value import Value, named
from nncomp.passes.cleanup import merge_duplicates
from nncomp.passes.padding.axes import Grid, Labels
from nncomp.passes.padding.rules import Packed, on_tokens
from nncomp.passes.padding.spans import Masks, anywhere, find_spans, picked
from nncomp.passes.settings import current_settings
from nncomp.passes.simplify import simplify
from nncomp.passes.size_hints import PACKED_TOKENS

# A key with less bias than this has no weight, unless scores differ by half as much. Older models
# add -10,000, which only a user who names the mask vouches for.
_HIDDEN, _HIDDEN_IF_NAMED = -0.99e9, -0.99e4


def skip_padding(graph: Graph) -> Graph:
    """Run per-token ops only on the tokens that some output depends on."""
    settings, taken = current_settings(), {x.name for x in graph.symbols}
    first = next((x for x in graph.values if type(x) is ops.Attention and _mask_inputs(x)), None)
    if not first or not settings.target.has_loops or PACKED_TOKENS in taken:
        return graph
    limit = _HIDDEN_IF_NAMED if settings.names_padding else _HIDDEN
    sources, length = _mask_inputs(first), first.keys.shape[-2]
    stretched = (x for x in walk([first.bias, first.visible]) if isinstance(x, ops.Stretch))
    batches = (x.shape[0] for x in (*stretched, *sources, first) if x.rank and length != 1)
    for batch in dict.fromkeys(batches):
        for leading in (("b", "n"), ("n", "b")):
            packer = _Packer(Grid(batch, length), leading, sources)
            if result := packer.rewritten(graph, limit):
                return merge_duplicates(simplify(result))
    return graph


def _inputs_of(*values: Value) -> list[Value]:
    return [x for x in walk(values) if isinstance(x, ops.Input)]


def _mask_inputs(node: ops.Attention) -> list[Value]:
    return _inputs_of(node.bias, node.visible)


class _Packer:
    """It builds on stand-ins for the spans, which are known only once the exits are."""

    def __init__(self, grid: Grid, leading: Labels, mask_inputs: list[Value]) -> None:
        self._grid, self._leading, self._mask_inputs = grid, leading, set(mask_inputs)
        most = min(dims.bounds(grid.batch * grid.length)[1], dims.MAX_SYMBOLIC_SIZE)
        self._tokens = dims.symbol(PACKED_TOKENS, 0, most)
        self._firsts, self._counts = (ops.Input(x, "int64", (grid.batch,)) for x in ("f", "c"))
        self._inside = in_spans(self._firsts, self._counts, grid.length)
        self._ends = ops.Cumulate(self._counts, "sum", 0)
        self._packed: dict[Value, Packed] = {}
        self._plain: dict[Value, Value] = {}
        self._needs: dict[Value, Value | Masks] = {}  # by the new value that has them
        self._known_masks: dict[Hashable, Masks] = {}  # since layers share them

    def rewritten(self, graph: Graph, limit: float) -> Graph | None:
        for value in graph.values:
            with named(value.name):
                self._visit(value)
        roots = [*graph.binds, *graph.outputs.values()]
        if not all(x in self._plain for x in roots):
            return None
        used = walk([self._plain[x] for x in roots])
        if not any(isinstance(x, ops.PackedAttention) for x in used):
            return None
        needs = [self._needs[x] for x in used if x in self._needs]
        masks = list(dict.fromkeys(x for x in needs if isinstance(x, Masks)))
        flags = [x for x in needs if isinstance(x, Value)]
        firsts, counts = find_spans(self._grid, masks, flags, limit)
        total = ops.Bind(ops.reshape(ops.reduce(counts, "sum", [0]), ()), (), self._tokens)
        early = [x for x in graph.binds if self._plain[x] is x]
        late = [self._plain[x] for x in graph.binds if x not in early]
        if any(x.gives_size for x in late if isinstance(x, ops.Bind)):
            return None  # the spans might rest on such a size
        outputs = {name: self._plain[x] for name, x in graph.outputs.items()}
        binds = [x for x in (*early, total, *late) if isinstance(x, ops.Bind)]
        whole = Graph([*graph.inputs, self._firsts, self._counts], outputs, graph.guards, binds)
        return whole.substitute({}, {self._firsts: firsts, self._counts: counts})

    def _visit(self, value: Value) -> None:
        found = None
        if type(value) is ops.Attention:
            found = self._attention(value)
        elif any(x in self._packed for x in value.operands):
            found = on_tokens(value, self._packed, self._grid, self._entered)
        elif seed := self._seed(value):
            found = on_tokens(value, seed, self._grid, self._entered)
        if found:
            self._packed[value] = found
            if isinstance(value, ops.Attention):
                return
        if all(x in self._plain for x in value.operands):
            self._plain[value] = value.rebuilt([self._plain[x] for x in value.operands])
        if not self._is_original(value) and (left := self._exit(value)):
            self._plain[value] = left

    def _is_original(self, *values: Value) -> bool:
        return all(self._plain.get(x) is x for x in values)

    def _seed(self, value: Value) -> dict[Value, Packed]:
        """Packing starts at a lookup of weights, a product or a norm whose rows are the grid."""
        if not isinstance(value, ops.Gather | ops.MatMul | ops.Normalize):
            return {}
        x, grid = value.indices if isinstance(value, ops.Gather) else value.operands[0], self._grid
        sizes = [{"b": grid.batch, "n": grid.length}[letter] for letter in self._leading]
        if x.shape[:2] == tuple(sizes):
            leading = tuple("f" if size == 1 else at for at, size in zip(self._leading, sizes))
        elif x.shape[:1] == (dims.product(sizes),):
            leading = ("".join(self._leading) if grid.batch != 1 else "n",)
        else:
            return {}
        labels = leading + ("f",) * (x.rank - len(leading))
        return {x: Packed(data, labels)} if (data := self._entered(x, labels)) else {}

    def _entered(self, x: Value, labels: Labels) -> Value | None:
        """As [tokens, features...]. One that is the same for all tokens has 1 for their number."""
        shape = (1,) * (len(labels) - x.rank) + x.shape
        if (found := self._packed.get(x)) and ("f",) * (
            len(labels) - x.rank
        ) + found.labels == labels:
            return ops.reshape(found.data, (self._tokens, *self._grid.features(labels, shape)))
        if x not in self._plain:
            return None
        if not x.rank:
            return self._plain[x]
        front = self._grid.to_front(self._plain[x], labels)
        if front.shape[:2] == (1, 1):
            return ops.reshape(self._plain[x], front.shape[1:])
        whole = ops.broadcast(front, (*self._inside.shape, *front.shape[2:]))
        return packed(whole, self._inside, self._tokens)

    def _masks(self, node: ops.Attention, labels: Labels, is_packed: bool) -> Masks | None:
        """`labels` are those of its keys."""
        leading, rest = labels[0], (*["f"] * (node.rank - 3), "n", "f")
        if labels[1:] != rest or leading not in (("f",) if self._grid.batch == 1 else ("b", "bf")):
            return None
        if not self._is_original(node.bias, node.visible) or not _mask_inputs(node):
            return None

        def with_batch_axis(mask: Value) -> Value:
            shape = (1,) * (node.rank - mask.rank) + mask.shape
            factors = self._grid.factors((leading,), shape[:1])
            outer = [1, shape[0]] if leading == "f" else [size for _, size in factors]
            return ops.reshape(mask, (*outer, *shape[1:])) if mask.rank else mask

        key = node.bias, node.visible, node.hidden_score, labels, is_packed
        bias, visible = with_batch_axis(node.bias), with_batch_axis(node.visible)
        masks = Masks(bias, visible, node.hidden_score, is_packed)
        return self._known_masks.setdefault(key, masks)

    def _attention(self, node: ops.Attention) -> Packed | None:
        found = self._packed.get(node.queries)
        if not found or any(x.rank != node.rank for x in node.operands[:3]):
            return None
        if node.keys.shape[-2] != self._grid.length or not (
            masks := self._masks(node, found.labels, True)
        ):
            return None
        parts = [self._entered(x, found.labels) for x in node.operands[:3]]
        heads = [ops.move_axis(x, 0, x.rank - 2) for x in parts if x and x.shape[0] == self._tokens]
        if len(heads) < 3:
            return None
        changed = dict(
            zip(("queries", "keys", "values"), heads), bias=masks.bias, visible=masks.visible
        )
        spans = {"firsts": self._firsts, "counts": self._counts, "ends": self._ends}
        arguments: dict[str, Any] = node.arguments() | changed | spans
        result = ops.PackedAttention(**arguments, length=self._grid.length)
        self._needs[result] = masks
        return Packed(ops.move_axis(result, result.rank - 2, 0), found.labels)

    def _exit(self, node: Value) -> Value | None:
        """The node on unpacked operands, if the tokens that it does not read are known."""
        if not (read := self._read_by(node)):
            return None
        partial, need = read

        def plain(x: Value) -> Value | None:
            if x not in partial:
                return self._plain.get(x)
            return (
                unpacked_plain(x) if x in self._packed else x.rebuilt([unpacked_plain(*x.operands)])
            )

        def unpacked_plain(x: Value) -> Value:
            found = self._packed[x]
            return self._grid.from_front(unpacked(found.data, self._inside), found.labels)

        operands = [found for x in node.operands if (found := plain(x))]
        if len(operands) < len(node.operands):
            return None
        self._needs[result := node.rebuilt(operands)] = need
        return result

    def _read_by(self, node: Value) -> tuple[list[Value], Value | Masks] | None:
        """The operands of which it reads only some tokens, and which tokens those are."""
        packed, grid = self._packed, self._grid

        def where(x: Value, flags: Value, source: Value) -> tuple[list[Value], Value] | None:
            is_mask = self._is_original(source) and self._mask_inputs & {*_inputs_of(source)}
            inner = x.x if isinstance(x, ops.Stretch) else x
            if inner not in packed or inner.rank != node.rank or not is_mask:
                return None
            if inner is x:
                return [x], anywhere(grid.to_front(flags, packed[x].labels))
            if packed[inner].labels[0] != "b" or inner.shape[1:] != x.shape[1:]:
                return None
            # A batch of 1 may meet a mask with more rows, and then any token may be read.
            wide = anywhere(Grid(x.shape[0], grid.length).to_front(flags, packed[inner].labels))
            own = ops.crop_or_pad(wide, 0, 0, grid.batch)
            return [x], own | ops.sizes(
                [dims.is_negative(grid.batch - wide.shape[0])], dtype="bool"
            )

        match node:
            case ops.Mul(a, b):
                x, weights = (a, b) if self._is_original(b) else (b, a)
                return where(x, ops.cast(weights, "bool"), weights)
            case ops.Where(condition, a, b) if a is not b:
                return where(a, condition, condition) or where(b, ops.Not(condition), condition)
            case ops.MatMul(weights, x) if x in packed and packed[x].labels[-2:] == ("n", "f"):
                return where(x, ops.swap_last_axes(ops.cast(weights, "bool")), weights)
            case ops.Attention(queries, keys, values) if keys in packed and values in packed:
                labels = packed[keys].labels
                masks = (
                    self._masks(node, labels, False) if packed[values].labels == labels else None
                )
                return ([keys, values], masks) if masks and queries not in (keys, values) else None
            case ops.Slice(x) | ops.Gather(x) | ops.GatherElements(x) | ops.GatherND(x):
                is_few = 2 * dims.typical(node.type.size) <= dims.typical(x.type.size)
                if (
                    x in packed
                    and node not in packed
                    and is_few
                    and self._is_original(*node.operands[1:])
                ):
                    shape = (grid.batch, grid.length, *[1] * (packed[x].data.rank - 1))
                    numbers = ops.reshape(ops.Iota(grid.batch * grid.length), shape)
                    numbers = ops.broadcast(numbers, (*shape[:2], *packed[x].data.shape[1:]))
                    numbers = grid.from_front(numbers, packed[x].labels)
                    return [x], picked(grid, node.rebuilt([numbers, *node.operands[1:]]))
        return None
