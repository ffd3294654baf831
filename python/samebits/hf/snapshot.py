"""Tells, quickly enough for every pass, whether a model is still the one that was planned for."""

import copy
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import nn

from samebits.hf.sharding import is_sharded


class Snapshot:
    """Each module's class and children, whether its `forward` is replaced, and the types of its parameters. For a model
    that runs from a description, also its config, its buffers, and the attributes that were compared with the config.

    It holds the root's attributes and not the root, which holds it: a cycle would keep a deleted model in memory.
    """

    def __init__(
        self, root: Any = None, inner: Iterable[nn.Module] = (), watched: Iterable[tuple[nn.Module, str]] = ()
    ) -> None:
        watched = list(watched)
        self._owners, self._names = [vars(module) for module, _ in watched], [name for _, name in watched]
        self._modules = list(inner)
        everything = [] if root is None else [root, *self._modules]
        self._attributes = list(map(vars, self._modules))
        self._children = [module._modules for module in everything]
        self._parameters = [module._parameters for module in everything if module._parameters]
        if is_sharded(everything):
            self._parameters = []  # whose types FSDP changes in every pass
        self._buffers = [module._buffers for module in everything if module._buffers and watched]
        self._config = None if root is None else copy.deepcopy(_settings(root))
        self._children_then = list(map(dict, self._children))
        self._then = None if root is None else self._now(root)

    def matches(self, root: Any) -> bool:
        is_intact = self._children == self._children_then and self._now(root) == self._then
        return is_intact and _settings(root) == self._config

    def _now(self, root: nn.Module) -> tuple[object, ...]:
        # Loops that run in C take a third of a comprehension's time.
        weights = itertools.chain.from_iterable(map(dict.values, self._parameters))
        return (
            id(vars(root).get("forward")),
            list(map(type, self._modules)),
            list(map(operator.contains, self._attributes, itertools.repeat("forward"))),
            list(map(getattr, weights, itertools.repeat("dtype"), itertools.repeat(None))),
            list(map(dict.get, self._owners, self._names)),
            [_stamp(buffer) for buffers in self._buffers for buffer in buffers.values() if buffer is not None],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model gets a snapshot that matches nothing, and so is planned for again."""
        return Snapshot, ()


def _settings(model: Any) -> dict[str, Any]:
    """Without the private ones, which `generate` changes for the length of each call."""
    return {name: value for name, value in vars(model.config).items() if not name.startswith("_")}


def _stamp(tensor: Any) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
