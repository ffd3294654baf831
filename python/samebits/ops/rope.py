"""Rotary position embeddings (RoPE). See docs/rope.md."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from samebits._frameworks import Array, ArraySpec
from samebits.ops.options import Tuning
from samebits.ops.quantize import Quantized
from samebits.ops.registry import Gradients, NoGradientError, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows


@dataclass(frozen=True, slots=True)
class Rotary:
    """Pair i of a head's first `dim` channels turns by `base ** (-2 * i / dim)` radians for each position.

    Attributes:
        dim: Even, and at most the head dimension. 0 rotates nothing.
        base: `rope_theta`.
        interleaved: Channel 2i pairs with 2i + 1. Otherwise channel i pairs with i + dim / 2.
        scaling: How the context was stretched. "linear" divides every frequency by `factor`. "llama3" and "yarn" divide
            the slow ones, keep the fast ones, and blend those between.
        original_length: Of the context before it was stretched, for "llama3" and "yarn".
        slow_turns: A pair that makes fewer turns than this in that length is slow: `low_freq_factor` or `beta_slow`.
        fast_turns: One that makes more is fast: `high_freq_factor`, 4 by default, or `beta_fast`, 32 by default.
        truncate: Whether "yarn" rounds the blended range outward to whole pairs.
        attention_factor: Multiplies the rotated channels. By default it is 1, and under "yarn" `1 + 0.1 * ln(factor)`.
    """

    dim: int
    base: float = 10000.0
    _: KW_ONLY
    interleaved: bool = False
    scaling: str | None = None
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 1.0
    fast_turns: float | None = None
    truncate: bool = True
    attention_factor: float | None = None


def rope(
    q: Array,
    k: Array,
    positions: Array,
    rotary: Rotary,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    v: Array | None = None,
    k_cache: Array | Quantized | None = None,
    v_cache: Array | Quantized | None = None,
    slots: Array | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Normalizes each head of `q` and `k`, rotates it by its token's position, and writes the cache, in one launch.

    The bits are those of `rms_norm`, then `rope` alone, then `quantize`. A head's depend only on that head and its
    position, and the CPU returns the H100's. Every last axis has stride 1.

    Args:
        q: `[B, S, H, D]` or `[T, H, D]`, in BF16 or FP16. D is from 1 to 256.
        k: The same, with its own number of heads.
        positions: int32 or int64. It broadcasts to the axes before the heads.
        rotary: The frequencies, and how channels pair.
        q_weight: `[D]`, in BF16, FP16 or FP32. With it and `k_weight`, each head first goes through `rms_norm`.
        eps: Of that norm, as is `weight_offset`.
        v: In the shape of `k`, with its own head dimension. It comes with the next three, and is copied to the cache.
        k_cache: `[pages, page, Hkv, D]`, in the type of `k` or in FP8. An "fp8_tensor" has one scale, or one for each
            head. A plain cache has a page for each sequence.
        v_cache: Likewise, in the type of `k_cache`.
        slots: For each token, its page times the page's length, plus its row. One outside the cache is skipped. No two
            tokens may name the same slot.
        tuning: Only `max_sms` applies.

    Returns:
        The new `q` and `k`, or with a cache `q` alone.
    """
    return routed("rope")(
        q, k, positions, rotary, q_weight, k_weight, eps, weight_offset, v, k_cache, v_cache, slots, tuning
    )


@results_of(rope, names=("q_out", "k_out"), updates=("k_cache", "v_cache"))
def _results(q: Array, k: Array, k_cache: Any, **_: Any) -> Results:
    return ArraySpec(q.shape, q.dtype), ArraySpec(k.shape, k.dtype) if k_cache is None else None


def rope_backward(
    grad_q: Array,
    grad_k: Array,
    positions: Array,
    rotary: Rotary,
    *,
    q: Array | None = None,
    k: Array | None = None,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    frozen_weights: bool = False,
    workspace: Array | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes the gradients of `rope` without a cache, whose other arguments it has.

    Args:
        grad_q: With `grad_k`, the gradients of its results, in the type of `q`.
        q: With `k`, its inputs. Only the norms need them, so they come together with `q_weight` and `k_weight`.
        frozen_weights: Skips the weights' gradients, which sum the heads in an order that the shapes decide.
        workspace: Scratch memory for those sums.

    Returns:
        The gradients of `q`, `k`, `q_weight` and `k_weight`, with `None` for any that is absent.
    """
    return routed("rope_backward")(
        grad_q, grad_k, positions, rotary, q, k, q_weight, k_weight, eps, weight_offset, frozen_weights, workspace,
        tuning,
    )  # fmt: skip


_INPUTS = "q", "k", "q_weight", "k_weight"
_GRADIENTS = "q_out", "k_out", "grad_q_weight", "grad_k_weight"


@results_of(rope_backward, names=_GRADIENTS, assemble=lambda _, arrays: tuple(arrays))
def _backward_results(
    grad_q: Array, grad_k: Array, q_weight: Array | None, k_weight: Array | None, frozen_weights: bool, **_: Any
) -> Results:
    like = grad_q, grad_k, *((None, None) if frozen_weights else (q_weight, k_weight))
    return tuple(None if each is None else ArraySpec(each.shape, each.dtype) for each in like)


def _keep_what_norms_need(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    if arguments["k_cache"] is not None:
        raise NoGradientError(f"{min(needs)} requires grad, so rope takes no k_cache; use torch.no_grad()")
    names = () if arguments["q_weight"] is None else (*_INPUTS, "eps", "weight_offset")
    kept = {name: arguments[name] for name in ("positions", "rotary", "tuning", *names)}
    return rope(**arguments), kept | {"shapes": (arguments["q"].shape, arguments["k"].shape)}


@gradient_of(rope, *_INPUTS, forward=_keep_what_norms_need)
def _gradients(needs: frozenset[str], *grads: Array | None, shapes: tuple[Any, Any], **kept: Any) -> Gradients:
    given = next(grad for grad in grads if grad is not None)
    grad_q, grad_k = (
        given.new_zeros(shape) if grad is None else with_dense_rows(grad)
        for grad, shape in zip(grads, shapes, strict=True)
    )
    found = rope_backward(grad_q, grad_k, frozen_weights=needs <= {"q", "k"}, **kept)
    return dict(zip(_INPUTS, found, strict=True))
