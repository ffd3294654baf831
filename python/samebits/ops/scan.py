"""Running sums and their kin. See docs/scan.md."""

from typing import Any, Literal, TypeAlias

from samebits._frameworks import Array, ArraySpec, DType, dtype_name
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed

ScanOp: TypeAlias = Literal["sum", "prod", "min", "max", "logsumexp"]


def scan(
    x: Array,
    *,
    op: ScanOp = "sum",
    axis: int = -1,
    exclusive: bool = False,
    reverse: bool = False,
    init: float | Array | None = None,
    offsets: Array | None = None,
    keys: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Array:
    """The running sums, products, minima, maxima or log-sum-exps of `x` along an axis.

    A row or segment has the bits that it has alone, on the CPU as on the GPU. A result depends on no later element, and
    a sum of non-negative elements never decreases.

    Args:
        x: BF16, FP16, FP32, FP64, an integer or bool, with any strides.
        op: "logsumexp" is for floats only. A NaN makes every later result NaN.
        axis: The axis to scan along.
        exclusive: Leave each element out of its own result, so that the first result is `init`.
        reverse: Scan from the end of the axis to its start.
        init: Combined into every result: a number, or one element of the result's type on the device. By default it is
            the operator's identity.
        offsets: int32 or int64 `[segments + 1]`, never decreasing. Every row starts anew at each of these positions.
        keys: int32 or int64, in the shape of `x` or of its axis alone. A row starts anew wherever its key changes.
        out_dtype: By default the type of `x`, or int64 for bool. Floats are accumulated in FP32, or in FP64 if this is.
            Integers wrap in this type, which must hold every value of that of `x`.
        out: Receives the result. It may have any strides, and may be `x` itself.
        tuning: Only `max_sms` applies.
        workspace: A dense array of any type to use as scratch memory on a GPU. By default the framework allocates it.
    """
    return routed("scan")(x, op, axis, exclusive, reverse, init, offsets, keys, out_dtype, out, tuning, workspace)


@results_of(scan)
def _results(x: Array, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec(x.shape, out_dtype or ("int64" if dtype_name(x.dtype) == "bool" else x.dtype)),)
