"""Says why two headers' devices may give different bits."""

import re

from samebits.rollouts.record import Header

_HOPPER = "9.0"  # whose tensor core the CPU models


def likely_cause(then: Header, now: Header, *, multiplies_fp8: bool) -> str | None:
    """None if they are known to share their bits. `multiplies_fp8` says that Hopper runs the model in FP8."""
    recorded, here = _capability(then), _capability(now)
    places = f"it was recorded on {_described(then)}, and this is {_described(now)}"
    if recorded != here:
        # By published models, Ampere and Ada add 8 products in a step, and Hopper and Blackwell 16.
        if recorded.startswith("8.") != here.startswith("8."):
            return f"{places}. Their tensor cores round differently; verify it on a device like the first"
        return f"{places}. Their tensor cores are not known to round alike; verify it on a device like the first"
    if _is_portable(then) == _is_portable(now):
        return None
    if here != _HOPPER:
        return f"{places}. These back ends are not known to share their bits"
    return f"{places}. The portable back end multiplies FP8 in its own way" if multiplies_fp8 else None


def _capability(header: Header) -> str:
    if header.architecture == "cpu":
        return _HOPPER
    return header.capability or re.sub(r"sm_(\d+)(\d)a?", r"\1.\2", header.architecture)


def _is_portable(header: Header) -> bool:
    """The other kernels use instructions of one architecture alone, whose name then ends in "a"."""
    return header.architecture != "cpu" and not header.architecture.endswith("a")


def _described(header: Header) -> str:
    if header.architecture == "cpu":
        return "the CPU (as an H100)"
    kernels = f"{'portable ' * _is_portable(header)}{header.architecture} kernels"
    return f"a GPU of compute capability {_capability(header)} with the {kernels}"
