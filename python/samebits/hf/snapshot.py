"""Tells, quickly enough for every pass, whether a model is still the one that was planned for."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import nn


class Snapshot:
    """Each module's class and children, whether its `forward` is replaced, and the types of its parameters.

    It holds the root's attributes and not the root, which holds it: a cycle would keep a deleted model in memory.
    """

    def __init__(self, root: nn.Module | None = None, inner: Iterable[nn.Module] = ()) -> None:
        self._modules = list(inner)
        everything = [] if root is None else [root, *self._modules]
        self._attributes = list(map(vars, self._modules))
        self._children = [module._modules for module in everything]
        self._parameters = [module._parameters for module in everything if module._parameters]
        self._children_then = list(map(dict, self._children))
        self._then = None if root is None else self._now(root)

    def matches(self, root: nn.Module) -> bool:
        return self._children == self._children_then and self._now(root) == self._then

    def _now(self, root: nn.Module) -> tuple[object, ...]:
        # Loops that run in C take a third of a comprehension's time.
        weights = itertools.chain.from_iterable(map(dict.values, self._parameters))
        return (
            "forward" in vars(root),
            list(map(type, self._modules)),
            list(map(operator.contains, self._attributes, itertools.repeat("forward"))),
            list(map(getattr, weights, itertools.repeat("dtype"), itertools.repeat(None))),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model gets a snapshot that matches nothing, and so is planned for again."""
        return Snapshot, ()
