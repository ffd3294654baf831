"""From a router's logits to each token's experts. See docs/moe.md."""

from typing import Any, Literal

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed


def route(
    logits: Array,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    index_dtype: DType = "int64",
    tuning: Tuning | None = None,
) -> tuple[Array, Array]:
    """Returns the FP32 weights and the ids of each token's `k` best experts, best first, as `moe` takes them.

    Ties go to the lowest index. A token's bits depend on its own logits alone, and the CPU returns the H100's.

    Args:
        logits: `[tokens, E]`, in BF16, FP16 or FP32. E is at most 1024.
        k: From 1 to 32.
        scoring: What turns the logits into scores.
        normalize: Whether to divide the chosen scores by their sum.
        scale: Then multiplies them.
        bias: `[E]`, for "sigmoid": added to the scores for the choice, and not for the weights.
        groups: For "sigmoid": the experts form up to 32 groups of equal size.
        top_groups: Only this many groups keep their experts: those whose two best choices have the highest sums.
        index_dtype: int32 or int64.
        tuning: Only `max_sms` applies.
    """
    weights, ids = routed("route")(logits, k, scoring, normalize, scale, bias, groups, top_groups, index_dtype, tuning)
    return weights, ids


@results_of(route, names=("weights", "ids"))
def _results(logits: Array, k: int, index_dtype: DType, **_: Any) -> Results:
    return ArraySpec((logits.shape[0], k), "float32"), ArraySpec((logits.shape[0], k), index_dtype)


def route_backward(
    grad: Array,
    logits: Array,
    ids: Array,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the gradient of `logits` under `route`, in their type. The CPU returns the H100's bits.

    Args:
        grad: `[tokens, k]`, in FP32: the gradient of the weights.
        ids: What `route` chose with the same options.
    """
    return routed("route_backward")(grad, logits, ids, scoring, normalize, scale, tuning)


@results_of(route_backward)
def _backward_results(logits: Array, **_: Any) -> Results:
    return (ArraySpec(logits.shape, logits.dtype),)


def _forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    weights, ids = route(**arguments)
    kept = {name: arguments[name] for name in ("logits", "scoring", "normalize", "scale", "tuning")}
    return (weights, ids), kept | {"ids": ids}


@gradient_of(route, "logits", "bias", forward=_forward)
def _gradients(needs: frozenset[str], grad: Array, _: None, **kept: Any) -> Gradients:
    """The bias only sways the choice, so its gradient is `None`."""
    return {"logits": route_backward(grad, **kept)} if "logits" in needs and grad is not None else {}
