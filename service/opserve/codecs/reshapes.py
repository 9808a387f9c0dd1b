"""Translates between the shapes of a Triton configuration and the model's own, in the server.

In both, -1 is a free size. A tensor whose configuration says nothing new has none of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opserve.codecs.values import Shape
from opserve.errors import BadRequest


@dataclass(frozen=True)
class InputReshape:
    name: str
    shown: Shape
    own: Shape  # the compiled codec reads it, to shape a body that is one bare tensor

    def __call__(self, sent: Shape) -> Shape:
        """The shape in which the model takes what a client sent."""
        if agree(sent, self.shown):
            return translate(sent, self.shown, self.own)
        if agree(sent, self.own):
            return sent
        # As for any model, a column may be [N] or [N, 1], and a scalar [] or [1].
        if len(sent) <= 1 and agree((*sent, 1), self.own):
            return (*sent, 1)
        if len(sent) <= 2 and sent[-1:] == (1,) and agree(sent[:-1], self.own):
            return sent[:-1]
        if sent == (0,) and self.own[:1] == (-1,):  # an empty list cannot show the sizes inside it
            return tuple(max(size, 0) for size in self.own)
        raise BadRequest(
            f"Input {self.name!r} must have the shape {list(self.shown)} that the model's config.pbtxt "
            f"gives it, but {list(sent)} arrived; send that shape, or change its dims in the config.",
            code="invalid_shape",
        )


@dataclass(frozen=True)
class OutputReshape:
    shown: Shape
    own: Shape

    def __call__(self, actual: Shape) -> Shape | None:
        """The shape in which a client gets the model's output. None: as it is, since it fits no other."""
        if not actual and set(self.shown) <= {1, -1}:
            return (1,) * len(self.shown)
        return translate(actual, self.own, self.shown) if agree(actual, self.own) else None


def agree(first: Sequence[int], second: Sequence[int]) -> bool:
    if len(first) != len(second):
        return False
    for a, b in zip(first, second, strict=True):  # noqa: SIM110 (a request may pay for it, and this is faster)
        if a != b and a != -1 and b != -1:
            return False
    return True


def translate(shape: Shape, source: Shape, target: Shape) -> Shape:
    """`shape` agrees with `source`. Its free sizes carry over to `target`, in their order."""
    if source == target:
        return shape
    free = iter([size for size, declared in zip(shape, source, strict=True) if declared == -1])
    return tuple([next(free) if size == -1 else size for size in target])
