"""Asks what a call would do, without running it. Its arrays may be real, meta tensors or `ArraySpec`s."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits import _core
from samebits.runtime.machine import Kernel


@dataclass(frozen=True)
class Support:
    """True if a call would run. Otherwise `reason` is the message of the error that it would raise."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


class Plan(NamedTuple):
    """Every kernel that a call may run, at any batch size and length, and the workspace that it needs on any GPU."""

    kernels: list[Kernel]
    workspace_bytes: int


def supports(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Support:
    """Whether `op(*args, **kwargs)` would run, and if not, why. It launches nothing and reads no array's values.

    Args:
        op: An operator, or any function that calls some.
        arch: An architecture such as "sm_100a". By default it is that of the arrays' device, or `target().arch` if they
            have no memory.
    """
    if not callable(op):
        raise TypeError(f"op is of type {type(op).__name__}; it must be a function, such as samebits.gemm")
    try:
        _core.inquire(functools.partial(op, *args, **kwargs), arch, False)
    except (TypeError, ValueError) as error:
        return Support(str(error))
    return Support()


def plan(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
    """Takes the arguments of `supports`, and raises what the call would.

    By default `arch` is that of the arrays' GPU, or `target().arch` if they are on none.
    """
    kernels, workspace_bytes = _core.inquire(functools.partial(op, *args, **kwargs), arch, True)
    return Plan([Kernel(*fields) for fields in kernels], workspace_bytes)
