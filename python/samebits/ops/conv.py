"""The short convolution in front of a Gated DeltaNet. See docs/gdn.md."""

from typing import Any

from samebits._frameworks import Array, ArraySpec
from samebits.ops.options import Tuning
from samebits.ops.recurrent import differentiate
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


def causal_conv1d_backward(
    grad: Array,
    x: Array,
    weight: Array,
    state: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    offsets: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Any:
    """The backward pass of `causal_conv1d`. Autograd calls it for a call with `update_state=False`.

    `grad` is the gradient of the output, in its shape and type. `state` holds what preceded `x`: it is a constant, and
    is only read. The other arguments are the forward call's, and `workspace` is as in `gemm`. A sequence's gradient has
    the same bits in any batch, and padding gets 0.

    Returns:
        The gradients of `x` and `weight`, and then that of `bias` if it is given. Each has its input's shape and type.
    """
    return routed("causal_conv1d_backward")(
        grad, x, weight, state, bias, activation, offsets, slots, has_state, tuning, workspace
    )


@results_of(causal_conv1d_backward, names=("grad_x", "grad_weight", "grad_bias"))
def _gradients(x: Array, weight: Array, bias: Array | None, **_: Any) -> Results:
    return tuple(None if each is None else ArraySpec(each.shape, each.dtype) for each in (x, weight, bias))


differentiate(causal_conv1d, causal_conv1d_backward, "x", "weight", "bias")
