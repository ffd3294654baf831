"""The short convolution in front of a Gated DeltaNet. See docs/gdn.md."""

from typing import Any

from samebits._frameworks import Array, ArraySpec
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


def causal_conv1d(
    x: Array,
    weight: Array,
    state: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    offsets: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    snapshots: Array | None = None,
    snapshot_slots: Array | None = None,
    update_state: bool = True,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Convolves each channel with its last W inputs, for prefill and decode alike.

    Calls that cut a sequence anywhere give the bits of one call, and the CPU returns the H100's bits. Every array may
    have any strides. The arguments from `offsets` to `update_state` are those of `gdn_decode`.

    Args:
        x: `[B, T, C]`, or `[T, C]` with `offsets`, in BF16, FP16 or FP32.
        weight: `[C, W]`, in any of those types. W is 2, 3 or 4, and the last column meets the current token.
        state: `[slots, C, W - 1]` or `[slots, C, W]`, in `x`'s type: the last inputs, oldest first. Updated in place.
        bias: `[C]`, in any of those types.
        activation: "silu", or `None`.
        snapshots: `[B, steps, C, W - 1]`, or with the state's W.
        out: Receives the result, in `x`'s shape and type. It overlaps no input.
        tuning: Overrides the planner.
    """
    return routed("causal_conv1d")(
        x, weight, state, bias, activation, offsets, slots, has_state, snapshots, snapshot_slots, update_state, out,
        tuning,
    )  # fmt: skip


@results_of(causal_conv1d, updates=("state", "snapshots"))
def _results(x: Array, **_: Any) -> Results:
    return (ArraySpec(x.shape, x.dtype),)
