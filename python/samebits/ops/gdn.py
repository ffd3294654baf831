"""Gated DeltaNet. See docs/gdn.md."""

from typing import Any

from samebits._frameworks import Array, ArraySpec
from samebits.ops.options import Tuning
from samebits.ops.recurrent import differentiate
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


def gdn_decode(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    offsets: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    snapshots: Array | None = None,
    snapshot_slots: Array | None = None,
    update_state: bool = True,
    l2norm: bool = True,
    scale: float | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Runs the gated delta rule token by token: `S *= exp(g)`, `S += beta * outer(v - S @ k, k)`, `out = S @ q`.

    The state is rounded to its type after every token, so T tokens give the bits of T calls, at any T and in any batch.
    The CPU returns the H100's bits. Index arrays are int32 or int64, on the operands' device.

    Args:
        q: `[B, T, H, K]`, BF16 or FP16, with stride 1 on the last axis. K is 64, 128 or 256.
        k: In `q`'s shape and type.
        v: `[B, T, HV, V]`, in `q`'s type. V is 64, 128 or 256. Value head j reads key head `j // (HV // H)`.
        g: `[B, T, HV]`: the log of the decay. It may be BF16, FP16 or FP32, as may the other gates.
        beta: `[B, T, HV]`: the step size.
        state: `[slots, HV, V, K]`, BF16 or FP32, updated in place. Its rows are dense, and aligned to 16 bytes.
        a_log: `[HV]`. With it and `dt_bias`, `g` and `beta` are raw projections: the log decay is
            `-exp(a_log) * softplus(g + dt_bias)`, and the step size is `sigmoid(beta)`.
        dt_bias: `[HV]`.
        offsets: `[B + 1]`: sequence b owns rows `offsets[b]` up to `offsets[b + 1]`, and the tokens' arrays drop B.
            Rows of no sequence give 0. An empty sequence keeps its state.
        slots: `[B]`: each sequence's place in `state`, and b by default. No two may be equal. One that is negative or
            outside the pool marks padding, which gives 0 and touches no state.
        has_state: `[B]`, boolean or integer. Where it is false, a sequence starts from zeros.
        snapshots: `[B, steps, HV, V, K]`: receives the state after each token. A dense call needs `steps >= T`; a
            packed sequence's later tokens are not saved.
        snapshot_slots: `[B, steps]`, in place of `snapshots`: the slots of `state` that receive those. A negative one
            is skipped.
        update_state: Whether each sequence's slot receives its last state.
        l2norm: Whether to divide each q and k by `sqrt(sum(x * x) + 1e-6)`.
        scale: Multiplies q. `K ** -0.5` by default.
        out: Receives the result, in `v`'s shape and type. Its last axis has stride 1, and it overlaps no input.
        tuning: Overrides the planner.
    """
    return routed("gdn_decode")(
        q, k, v, g, beta, state, a_log, dt_bias, offsets, slots, has_state, snapshots, snapshot_slots,
        update_state, l2norm, scale, out, tuning,
    )  # fmt: skip


def gdn_prefill(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    offsets: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    update_state: bool = True,
    l2norm: bool = True,
    scale: float | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Array:
    """Computes what `gdn_decode` does, from the same arguments, in chunks of 64 tokens on the tensor cores.

    Its bits are not `gdn_decode`'s. They are the same in any batch, and with an FP32 state also when calls cut a
    sequence at multiples of 64. The CPU returns the H100's bits. `workspace` is as in `gemm`.
    """
    return routed("gdn_prefill")(
        q, k, v, g, beta, state, a_log, dt_bias, offsets, slots, has_state,
        update_state, l2norm, scale, out, tuning, workspace,
    )  # fmt: skip


@results_of(gdn_decode, gdn_prefill, updates=("state", "snapshots"))
def _results(v: Array, **_: Any) -> Results:
    return (ArraySpec(v.shape, v.dtype),)


def gdn_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    offsets: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    l2norm: bool = True,
    scale: float | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Any:
    """The backward pass of `gdn_decode` and `gdn_prefill`. Autograd calls it for a call with `update_state=False`.

    `grad` is the gradient of the output, and follows the rules for `out`. `state` holds what the sequences started
    from: it is a constant, and is only read. The other arguments are the forward call's, and `workspace` is as in
    `gemm`. A sequence's gradients have the same bits in any batch, and padding gets 0.

    Returns:
        The gradients of `q`, `k`, `v`, `g` and `beta`, and then those of `a_log` and `dt_bias` if they are given. Each
        has its input's shape and type.
    """
    return routed("gdn_backward")(
        grad, q, k, v, g, beta, state, a_log, dt_bias, offsets, slots, has_state, l2norm, scale, tuning, workspace
    )


_INPUTS = "q", "k", "v", "g", "beta", "a_log", "dt_bias"


@results_of(gdn_backward, names=tuple(f"grad_{name}" for name in _INPUTS))
def _gradients(**arguments: Any) -> Results:
    return tuple(None if x is None else ArraySpec(x.shape, x.dtype) for x in map(arguments.get, _INPUTS))


differentiate(gdn_decode, gdn_backward, *_INPUTS)
differentiate(gdn_prefill, gdn_backward, *_INPUTS)
