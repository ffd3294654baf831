"""What FSDP2 does to a model: it subclasses modules, swaps their parameters, and casts what goes in and out of them.

Nothing of it is imported: whoever holds a sharded model has done that.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

PACKAGE = "torch.distributed.fsdp"


class Opaque:
    """Carries an argument past FSDP, which copies each dataclass and casts the floats in it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it."""
    return PACKAGE in sys.modules and isinstance(module, getattr(sys.modules[PACKAGE], "FSDPModule", ()))


def is_shard(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    return PACKAGE in sys.modules and any(is_unit(x) or any(map(is_shard, x._parameters.values())) for x in modules)


def own_class(module: nn.Module) -> Any:
    """Its class, but for FSDP's subclass."""
    return type(module).__bases__[1] if is_unit(module) else type(module)


def set_own_class(module: nn.Module, cls: type) -> None:
    if own_class(module) is not cls:
        classes: tuple[type, type] = type(module), cls
        module.__class__ = _unit_class(*classes) if is_unit(module) else cls


@functools.cache
def _unit_class(like: type, cls: type) -> type:
    return type(f"FSDP{cls.__name__}", (like.__bases__[0], cls), {"__deepcopy__": vars(like)["__deepcopy__"]})


def uncast(returned: torch.Tensor, computed: torch.Tensor) -> torch.Tensor:
    """Undoes a policy's `output_dtype`. The gradient still goes through `returned`, which carries FSDP's hooks."""
    if returned.dtype == computed.dtype:
        return returned
    finite = returned.to(computed.dtype).nan_to_num()
    return computed.detach() + (finite - finite.detach())


def groups_of(model: nn.Module) -> list[Any]:
    """The process groups whose ranks share the model's weights, and so must call it equally often."""
    shard: Any = next(filter(is_shard, model.parameters()), None) if PACKAGE in sys.modules else None
    return [] if shard is None else list(shard.device_mesh.get_all_groups())
