"""The largest entries along the last axis. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


def top_k(x: Array, k: int, *, index_dtype: DType = "int64", tuning: Tuning | None = None) -> tuple[Array, Array]:
    """Returns the `k` largest entries of each row, largest first, and their indices.

    Ties go to the lowest index, -0 ties with +0, and NaN is above +inf.

    Args:
        x: `[..., N]`.
        k: At most N, and at most 4096.
        index_dtype: int32 or int64.
        tuning: Only `max_sms` applies.
    """
    values, indices = routed("top_k")(x, k, index_dtype, tuning)
    return values, indices


@results_of(top_k, names=("values", "indices"))
def _results(x: Array, k: int, index_dtype: DType, **_: Any) -> Results:
    shape = (*x.shape[:-1], k)
    return ArraySpec(shape, x.dtype), ArraySpec(shape, index_dtype)
