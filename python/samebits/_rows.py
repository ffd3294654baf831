"""The operators over the last axis. A row's bits depend on that row alone, and the CPU returns the H100's.

Values are BF16, FP16 or FP32, in any mix. The last axis has stride 1, and at most 2**20 elements. An option that may be
an array has one element for each row, or broadcasts to that: FP32 for a real number, else int32 or int64.
"""

from typing import Any

from samebits import _core
from samebits._frameworks import Array, DType
from samebits._operators import Activation, Tuning
from samebits._routing import routed


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    gate: Array | None = None,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes `x / sqrt(mean(x**2) + eps) * (weight + weight_offset) * silu(gate)`, and rounds it once.

    Args:
        x: `[..., N]`.
        weight: `[N]`.
        eps: Not negative.
        weight_offset: 1 for zero-centred weights.
        gate: In the shape of `x`.
        residual: In the shape of `x`. What is normalized is then `x + residual`, rounded to the residual's type.
        residual_out: Receives that sum. It may be `residual` or `x` itself.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` itself.
        tuning: Only `max_sms` applies.

    Returns:
        `out`, or with a residual a tuple of `out` and the sum.
    """
    return routed("rms_norm", _core.rms_norm)(
        x, weight, eps, weight_offset, gate, residual, residual_out, out_dtype, out, tuning
    )


def activation(
    x: Array,
    kind: str | Activation,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Applies an activation, with the arithmetic of `gemm`'s.

    Args:
        x: `[..., N]`, where N may be up to 2**30.
        kind: An `Activation`, or the name of its kind. A gated kind gives N / 2 columns.
        out_dtype: By default the type of `x`.
        out: Receives the result. Unless the kind is gated, it may be `x` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("activation", _core.activation)(x, kind, out_dtype, out, tuning)


def softmax(
    x: Array,
    *,
    temperature: float | Array = 1.0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the softmax of `x / temperature`. A row with a NaN or +inf, or with nothing but -inf, gives NaN.

    Args:
        x: `[..., N]`.
        temperature: Finite and not negative. 0 gives the limit, in which the largest entries share all probability.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("softmax", _core.softmax)(x, temperature, out_dtype, out, tuning)


def log_softmax(
    x: Array,
    *,
    temperature: float | Array = 1.0,
    index: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the logarithm of `softmax`, whose other arguments it has.

    Args:
        index: Picks one entry of each row, so that the result has no last axis. One outside the row gives NaN.
    """
    return routed("log_softmax", _core.log_softmax)(x, temperature, index, out_dtype, out, tuning)


def top_k(x: Array, k: int, *, index_dtype: DType = "int64", tuning: Tuning | None = None) -> tuple[Array, Array]:
    """Returns the `k` largest entries of each row, largest first, and their indices.

    Ties go to the lowest index, -0 ties with +0, and NaN is above +inf.

    Args:
        x: `[..., N]`.
        k: At most N, and at most 4096.
        index_dtype: int32 or int64.
        tuning: Only `max_sms` applies.
    """
    return routed("top_k", _core.top_k)(x, k, index_dtype, tuning)


def sample(
    logits: Array,
    seeds: int | Array,
    positions: int | Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
    return_logprobs: bool = False,
    index_dtype: DType = "int64",
    tuning: Tuning | None = None,
) -> Any:
    """Draws a token from each row. The draw depends only on the row, its options, its seed and its position.

    The filters apply in the order below, each to the distribution that the last one left, and ties go to the lowest
    index. A row whose softmax is NaN gives -1, as does one whose `temperature`, `top_p` or `min_p` is out of range in
    an array.

    Args:
        logits: `[..., vocabulary]`.
        seeds: Names a request's stream of random numbers by its 64 bits, so it may be signed or unsigned.
        positions: The place in that stream, such as the token's position in its sequence.
        temperature: Divides the logits. 0 takes the most likely token.
        top_k: Keeps this many tokens. 0 or less keeps all.
        top_p: Keeps the fewest tokens that have this much probability.
        min_p: Keeps the tokens that are at least this likely, relative to the most likely.
        return_logprobs: Also return, in FP32, what `log_softmax` gives each token at that temperature.
        index_dtype: int32 or int64.
        tuning: Only `max_sms` applies.

    Returns:
        The tokens, in the shape of `logits` less its last axis; or a tuple of them and their log-probabilities.
    """
    return routed("sample", _core.sample)(
        logits, seeds, positions, temperature, top_k, top_p, min_p, return_logprobs, index_dtype, tuning
    )
