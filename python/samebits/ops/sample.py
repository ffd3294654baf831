"""Seeded sampling. See docs/sampling.md."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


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
    an array. An option that is an array has one element for each row, or broadcasts to that.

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
    return routed("sample")(
        logits, seeds, positions, temperature, top_k, top_p, min_p, return_logprobs, index_dtype, tuning
    )


@results_of(sample, names=("tokens", "logprobs"))
def _results(logits: Array, return_logprobs: bool, index_dtype: DType, **_: Any) -> Results:
    shape = logits.shape[:-1]
    return ArraySpec(shape, index_dtype), ArraySpec(shape, "float32") if return_logprobs else None
