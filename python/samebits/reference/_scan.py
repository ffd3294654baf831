"""Inclusive scans along the last axis."""

from samebits.reference._arrays import Array, namespace
from samebits.reference._quantize import values

_OPS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum", "logsumexp": "logaddexp"}


def scan(x: Array, *, op: str = "sum", offsets: Array = None) -> Array:
    """Hillis and Steele's scan: each pass doubles the span that a result covers. Integers wrap in their own type."""
    xp, x = namespace(x), values(x) if "float" in str(x.dtype) else x
    if offsets is not None:
        segments = xp.searchsorted(offsets, xp.arange(x.shape[-1], device=x.device), side="right")
    for span in (2**power for power in range((x.shape[-1] - 1).bit_length())):
        joined = getattr(xp, _OPS[op])(x[..., :-span], x[..., span:])
        if offsets is not None:
            joined = xp.where(segments[:-span] == segments[span:], joined, x[..., span:])
        x = xp.concatenate([x[..., :span], joined], -1)
    return x
