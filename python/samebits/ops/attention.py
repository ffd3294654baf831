"""Attention over dense, packed or paged sequences. See docs/attention.md."""

from typing import Any, Literal

from samebits._frameworks import Array, ArraySpec, DType, dtype_name
from samebits.ops.options import Tuning
from samebits.ops.quantize import Quantized, result_dtype
from samebits.ops.registry import Gradients, NoGradientError, Results, gradient_of, results_of
from samebits.ops.routing import routed


def attention(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    scale: float | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    q_starts: Array | None = None,
    kv_starts: Array | None = None,
    kv_positions: Array | None = None,
    max_q_len: int | None = None,
    out_dtype: DType | None = None,
    out_scale: float | Array | None = None,
    return_lse: bool = False,
    return_amax: bool = False,
    out: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Any:
    """Computes `softmax(scale * q @ k.mT) @ v` for each head.

    A row's bits depend only on its query, the keys and values that it sees, and their absolute positions. A padded
    row, and a row that sees no key, gives 0. Index arrays are int32 or int64, on the operands' device, and `[B]` unless
    noted. Lengths, starts and offsets are clamped to the tensors, and a page that is not in the pool reads as zeros.
    The CPU returns the H100's bits.

    The operands are all BF16 or all FP16, or else `k` and `v` are FP8 and `q` is FP8 or 16-bit. An "fp8_tensor" operand
    may have a scale for each of its heads. Unless paged, `k` and `v` may be "mxfp8", under an "mxfp8" or BF16 `q`: `v`
    along the sequence, and the others along D.

    Args:
        q: `[B, S, H, D]`, or `[T, H, D]` with `q_offsets`. D is from 1 to 256.
        k: `[B, Skv, Hkv, D]`, or `[Tkv, Hkv, D]` with `kv_offsets`, or `[pages, page, Hkv, D]` with `page_table`.
            Query head h reads KV head `h // (H // Hkv)`.
        v: In `k`'s shape, with its own head dimension Dv.
        causal: Hides the keys right of the diagonal.
        window: How many keys a query sees left and right of its diagonal. `None` leaves a side open.
        align: Whether the diagonal joins the last query and the last key, or the first ones.
        scale: Multiplies the logits. `D ** -0.5` by default.
        sinks: `[H]`: one more logit for each head, with no value row.
        softcap: Turns each key's logit x into `softcap * tanh(x / softcap)`. Sinks are not capped.
        q_offsets: `[B + 1]`: sequence b owns rows `q_offsets[b]` up to `q_offsets[b + 1]` of a packed `q`.
        kv_offsets: The same for packed `k` and `v`.
        q_lens: Each sequence's real queries, counted from its start. All by default.
        kv_lens: The same for keys.
        page_table: `[B, max_pages]`: the pages that hold each sequence's keys, in order. It needs `kv_lens`.
        q_starts: Each sequence's first real query among its own rows (left padding). 0 by default.
        kv_starts: The same for keys.
        kv_positions: The first real key's absolute position, where a window's cache was trimmed. 0 by default.
        max_q_len: Ignored. Other libraries need it, but here the GPU plans from the lengths themselves.
        out_dtype: FP8, 16-bit or FP32. By default BF16 for an FP8 `q`, else `q`'s type.
        out_scale: Multiplies the output: a number, or one FP32 on the device.
        return_lse: Also return the natural log of each row's sum of exponentials, as FP32 in `q`'s shape less D.
        return_amax: Also return the largest |out| before `out_scale`, as an FP32 of rank 0.
        out: Receives the result, in `q`'s shape with Dv. Its last axis has stride 1, and it overlaps no input.
        tuning: Overrides the planner.
        workspace: A dense array of any type to use as scratch memory on a GPU. By default the framework allocates it.

    Returns:
        `out`, or a tuple of it and then `lse` and `amax`, as asked.
    """
    return routed("attention")(
        q, k, v, causal, window, align, scale, sinks, softcap, q_offsets, kv_offsets, q_lens, kv_lens, page_table,
        q_starts, kv_starts, kv_positions, max_q_len, out_dtype, out_scale, return_lse, return_amax, out, tuning,
        workspace,
    )  # fmt: skip


@results_of(attention, names=("out", "lse", "amax"))
def _results(q: Any, v: Any, out_dtype: DType | None, return_lse: bool, return_amax: bool, **_: Any) -> Results:
    return (
        ArraySpec((*q.shape[:-1], v.shape[-1]), result_dtype(q, out_dtype)),
        ArraySpec(q.shape[:-1], "float32") if return_lse else None,
        ArraySpec((), "float32") if return_amax else None,
    )


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    result: Array,
    lse: Array,
    *,
    grad_lse: Array | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    scale: float | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    q_starts: Array | None = None,
    kv_starts: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Any:
    """Computes the gradients of `attention`'s inputs. PyTorch's autograd calls it by itself.

    A sequence's gradients have the same bits in any batch and any layout. Padding, a query that sees no key and a key
    that no query sees get 0. Arguments that are not listed here are those of the forward call.

    Args:
        grad: The gradient of `result`. It, `q`, `k`, `v` and `result` are all BF16 or all FP16, with any strides.
        result: The `out` that the forward call returned.
        lse: The `lse` that it returned.
        grad_lse: The gradient of `lse`, in FP32, if the loss depends on that.

    Returns:
        The gradients of `q`, `k`, `v` and `sinks`, in their shapes and types. Without sinks the last is `None`.
    """
    return routed("attention_backward")(
        grad, q, k, v, result, lse, grad_lse, causal, window, align, scale, sinks, softcap, q_offsets, kv_offsets,
        q_lens, kv_lens, q_starts, kv_starts, tuning, workspace,
    )  # fmt: skip


@results_of(
    attention_backward, names=("grad_q", "grad_k", "grad_v", "grad_sinks"), assemble=lambda _, arrays: tuple(arrays)
)
def _backward_results(q: Any, k: Any, v: Any, sinks: Any, **_: Any) -> Results:
    return tuple(None if x is None else ArraySpec(x.shape, x.dtype) for x in (q, k, v, sinks))


_KEPT = (
    "q", "k", "v", "causal", "window", "align", "scale", "sinks", "softcap", "q_offsets", "kv_offsets", "q_lens",
    "kv_lens", "q_starts", "kv_starts", "tuning",
)  # fmt: skip


def _why_no_gradient(arguments: dict[str, Any]) -> str | None:
    for name in "qkv":
        if isinstance(arguments[name], Quantized) or arguments[name].dtype.itemsize == 1:
            return f"an FP8 {name}"
    if arguments["page_table"] is not None:
        return "a paged cache (page_table)"
    if "float8" in dtype_name(arguments["out_dtype"]):
        return "an FP8 out_dtype"
    if arguments["out_scale"] is not None:
        return "an out_scale"
    return "return_amax" if arguments["return_amax"] else None


def _forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    if reason := _why_no_gradient(arguments):
        raise NoGradientError(
            f"{min(needs)} requires grad, and attention has no gradient with {reason}; use torch.no_grad()"
        )
    return_lse = arguments.pop("return_lse")
    out, lse = attention(**arguments, return_lse=True)
    kept = {name: arguments[name] for name in _KEPT} | {"result": out, "lse": lse}
    return (out, lse) if return_lse else out, kept


@gradient_of(attention, "q", "k", "v", "sinks", forward=_forward)
def _backward(needs: frozenset[str], grad: Any, grad_lse: Any = None, *, result: Any, **kept: Any) -> Gradients:
    result = result.to(kept["q"].dtype)
    grad = result.new_zeros(result.shape) if grad is None else grad.to(result.dtype)
    gradients = attention_backward(grad, result=result, grad_lse=grad_lse, **kept)
    return dict(zip(("q", "k", "v", "sinks"), gradients, strict=True))
