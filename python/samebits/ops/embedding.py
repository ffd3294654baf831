"""Looks rows up in a table. See docs/embedding.md."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows


def embedding(
    ids: Array,
    weight: Array,
    *,
    padding_idx: int | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes `weight[ids]`, with a gradient that repeats.

    Args:
        ids: int32 or int64, in any shape. The CPU refuses one outside the table, and a GPU gives NaN for it.
        weight: `[V, D]`, in BF16, FP16 or FP32.
        padding_idx: This row is looked up like any other, but its gradient is 0. A negative one counts from the end.
        out_dtype: By default the type of `weight`.
        out: Receives the result, which has the shape of `ids` and then D.
        tuning: Only `max_sms` applies.
    """
    return routed("embedding")(ids, weight, padding_idx, out_dtype, out, tuning)


@results_of(embedding)
def _results(ids: Array, weight: Array, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec((*ids.shape, weight.shape[-1]), out_dtype or weight.dtype),)


def embedding_backward(
    grad: Array,
    ids: Array,
    num_embeddings: int,
    *,
    padding_idx: int | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the gradient of `weight` under `embedding`: each id's rows of `grad`, added in FP32 in token order.

    Args:
        grad: The gradient of its result.
        num_embeddings: V, the table's rows.
        out_dtype: By default the type of `grad`.
        out: Receives the result, which is `[V, D]`.
        workspace: Scratch memory, in which a GPU groups the tokens by id.
    """
    return routed("embedding_backward")(grad, ids, num_embeddings, padding_idx, out_dtype, out, workspace, tuning)


@results_of(embedding_backward)
def _backward_results(grad: Array, num_embeddings: int, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec((num_embeddings, grad.shape[-1]), out_dtype or grad.dtype),)


def _keep_ids(needs: frozenset[str], weight: Array, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    kept = {name: arguments[name] for name in ("ids", "padding_idx", "tuning")}
    return embedding(weight=weight, **arguments), kept | {"num_embeddings": weight.shape[0], "out_dtype": weight.dtype}


@gradient_of(embedding, "weight", forward=_keep_ids)
def _gradients(needs: frozenset[str], grad: Array, **kept: Any) -> Gradients:
    return {"weight": embedding_backward(with_dense_rows(grad), **kept)}
