"""Where a tensor's tokens lie among its axes, and how it looks with them in front.

Each axis has a label: "f" for features, "b" for the batch and "n" for the positions, or two of
these for an axis that a Reshape has merged. A batch of 1 has no label.
"""

from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.value import Value

Labels = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    batch: Dim
    length: Dim

    def factors(self, labels: Labels, shape: Shape) -> list[tuple[str, Dim]]:
        """The axes with the merged ones taken apart. One of size 1 broadcasts."""
        found: list[tuple[str, Dim]] = []
        for label, size in zip(labels, shape):
            own = {"b": self.batch, "n": self.length, "f": size}
            if label == "bf":
                own["f"] = dims.typical(size) // dims.typical(self.batch)
            found += ((letter, 1 if size == 1 else own[letter]) for letter in label)
        return found

    def features(self, labels: Labels, shape: Shape) -> Shape:
        return tuple(size for letter, size in self.factors(labels, shape) if letter == "f")

    def regrouped(self, labels: Labels, old: Shape, new: Shape) -> Labels | None:
        """The labels after a Reshape, unless it cuts the batch or the positions apart."""
        queue: list[tuple[str, Dim]] = []
        for letter, size in (x for x in self.factors(labels, old) if x[1] != 1):
            merges = letter == "f" and queue and queue[-1][0] == "f"
            queue.append((letter, queue.pop()[1] * size if merges else size))
        found = []
        for size in new:
            label = ""
            while size != 1 and queue:
                letter, held = queue.pop(0)
                large, small = (held, size) if letter == "f" else (size, held)
                ratio = dims.typical(large) // max(dims.typical(small), 1)
                rest = next((x for x in (ratio, self.batch, self.length) if x * small == large), 0)
                if rest == 0:
                    return None
                label, size = label + letter, 1 if letter == "f" else rest
                if letter == "f" and rest != 1:
                    queue.insert(0, ("f", rest))
            if size != 1 or label not in ("", "f", "b", "n", "bn", "nb", "bf"):
                return None
            found.append(label or "f")
        return None if queue else tuple(found)

    def to_front(self, x: Value, labels: Labels) -> Value:
        """As [batch, length, features...], where the first two may be 1."""
        factors = self.factors(labels, (1,) * (len(labels) - x.rank) + x.shape)
        factors += [] if self.batch != 1 else [("b", 1)]
        order = sorted(range(len(factors)), key=lambda at: "bnf".index(factors[at][0]))
        return ops.Transpose(ops.reshape(x, [size for _, size in factors]), tuple(order))

    def from_front(self, x: Value, labels: Labels) -> Value:
        """The reverse, for a whole grid."""
        letters = "".join(labels) + ("" if self.batch != 1 else "b")
        order = sorted(range(len(letters)), key=lambda at: "bnf".index(letters[at]))
        x = ops.Transpose(x, tuple(map(order.index, range(len(order)))))
        sizes = iter(x.shape)
        return ops.reshape(x, [dims.product(next(sizes) for _ in label) for label in labels])


def feature_axis(labels: Labels, axis: int) -> int:
    """Its number in the packed tensor, whose first axis is the tokens."""
    return 1 + sum("f" in label for label in labels[:axis])
