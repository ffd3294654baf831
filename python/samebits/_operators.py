"""The operators' signatures and manuals. The extension does all the work, checks included."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from samebits import _core
from samebits._frameworks import Array, DType
from samebits._quantized import Quantized
from samebits._routing import routed


@dataclass(frozen=True, kw_only=True, slots=True)
class Tuning:
    """Overrides the planner on a GPU. 0 leaves a choice to it. No choice changes a result's bits.

    Attributes:
        max_sms: Use at most this many SMs.
        block_m: With `block_n`, the output tile of one SM in `gemm`.
        cluster_m: With `cluster_n`, the tiles along M and N that share their loads in `gemm`: 1x1, 2x1, 1x2, 2x2, 4x1
            or 1x4.
        fallback_m: With `fallback_n`, a smaller cluster that divides that one, for the SMs that can't form it.
        scheduler: In `gemm`, each cluster has a "fixed" share of the tiles, or takes the next from a "queue". On
            Blackwell that is cluster launch control.
        cluster: 1 or 2 SMs share their loads of K and V in `attention`. Only some dense calls heed it.
        split: In `attention`, 1 never spreads a sequence's segments of keys over SMs, and 2 spreads all that it can.
            In `gdn_decode`, 2 spreads a head's state over twice as many blocks as 1, and 3 over half as many.
        query_tile: 128 or 192 query rows for each SM in `attention`. Only some dense calls heed it.
    """

    max_sms: int = 0
    block_m: int = 0
    block_n: int = 0
    cluster_m: int = 0
    cluster_n: int = 0
    fallback_m: int = 0
    fallback_n: int = 0
    scheduler: Literal["fixed", "queue"] | None = None
    cluster: int = 0
    split: int = 0
    query_tile: int = 0


@dataclass(frozen=True, slots=True)
class Activation:
    """An activation function with its parameters. One that has none can be given by its name alone.

    A gated kind computes `f(gate) * up`, and so halves the width. gpt-oss has
    `Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)`.

    Attributes:
        kind: "relu", "gelu", "gelu_tanh" or "silu"; or the gated "swiglu", "geglu" or "geglu_tanh".
        slope: "silu" and "swiglu" compute `x * sigmoid(slope * x)`. It is positive.
        limit: For gated kinds: the gate is held to at most this, and the up value to within this of 0.
        up_offset: For gated kinds: added to the up value, after the limit.
        interleaved: For gated kinds: gates and up values alternate. Otherwise the first half are the gates.
    """

    kind: str
    _: KW_ONLY
    slope: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False


def gemm(
    a: Array | Quantized,
    b: Array | Quantized,
    *,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    residual: Array | None = None,
    out_dtype: DType | None = None,
    out_format: str | None = None,
    quantize_scale: float | Array | None = None,
    out: Array | Quantized | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes `activation(alpha * a @ b.mT + bias) + residual`, and rounds it once.

    An element's bits depend only on its rows of `a` and `b`, their scales, and its own part of the other arguments. The
    CPU returns the H100's bits.

    Args:
        a: `[..., M, K]`: BF16, FP16, FP8, or quantized along K in any format.
        b: `[..., N, K]`, as `nn.Linear` stores it. The leading dimensions broadcast. It is FP8, quantized along K in
            any format, or of a 16-bit `a`'s type. "mxfp8", "mxfp4" and "nvfp4" don't go with an `a` in "fp8_1x128" or
            "fp8_128x128".
        alpha: Multiplies the product.
        bias: `[N]`, in BF16, FP16 or FP32.
        activation: An `Activation`, or the name of its kind. A gated kind gives N / 2 columns.
        residual: BF16, FP16 or FP32, with the result's last axis and stride 1 along it. Its other axes broadcast.
        out_dtype: BF16, FP16 or FP32. By default the type of a 16-bit `a`, else BF16. Under an FP8 `out_format` it is
            that of the elements, E4M3 by default.
        out_format: Returns the `Quantized` that `quantize(result, out_format)` gives for the FP32 result.
        quantize_scale: The `scale` of that `quantize`, for "fp8_tensor" and "nvfp4". By default it is measured.
        out: Receives the result, `[..., M, N]`. Its last axis has stride 1. It may be `residual` itself, and otherwise
            overlaps no input. A `Quantized` implies its `out_format`, and receives its scales too.
        tuning: Overrides the planner.
    """
    return routed("gemm", _core.gemm)(
        a, b, alpha, bias, activation, residual, out_dtype, out_format, quantize_scale, out, tuning
    )


def grouped_gemm(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array,
    *,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    residual: Array | None = None,
    out_dtype: DType | None = None,
    out_format: str | None = None,
    quantize_scale: float | Array | None = None,
    out: Array | Quantized | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """For each group g, computes `gemm(a[offsets[g] : offsets[g + 1]], b[g])`, bit for bit, into the same rows.

    The result is 0 in the rows before the first offset and from the last one on. Formats, and the arguments not listed
    here, are those of `gemm`.

    Args:
        a: `[rows, K]`, sorted by group, with no padding.
        b: `[E, N, K]`, with E from 1 to 1024. The scale of "fp8_tensor" and the global scale of "nvfp4" may be `[E]`.
        offsets: `[E + 1]`, int32 or int64, on the operands' device. Each is clamped to the rows of `a`, and they
            must not decrease.
        bias: `[E, N]` or `[N]`.
    """
    return routed("grouped_gemm", _core.grouped_gemm)(
        a, b, offsets, alpha, bias, activation, residual, out_dtype, out_format, quantize_scale, out, tuning
    )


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
) -> Any:
    """Computes `softmax(scale * q @ k.mT) @ v` for each head.

    A row's bits depend only on its query, the keys and values that it sees, and their absolute positions. A padded
    row, and a row that sees no key, gives 0. Index arrays are int32 or int64, on the operands' device, and `[B]` unless
    noted. Lengths, starts and offsets are clamped to the tensors, and a page that is not in the pool reads as zeros.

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
        max_q_len: A hint for planning that never changes bits.
        out_dtype: FP8, 16-bit or FP32. By default BF16 for an FP8 `q`, else `q`'s type.
        out_scale: Multiplies the output: a number, or one FP32 on the device.
        return_lse: Also return the natural log of each row's sum of exponentials, as FP32 in `q`'s shape less D.
        return_amax: Also return the largest |out| before `out_scale`, as an FP32 of rank 0.
        out: Receives the result, in `q`'s shape with Dv. Its last axis has stride 1, and it overlaps no input.
        tuning: Overrides the planner.

    Returns:
        `out`, or a tuple of it and then `lse` and `amax`, as asked.
    """
    return routed("attention", _core.attention)(
        q, k, v, causal, window, align, scale, sinks, softcap, q_offsets, kv_offsets, q_lens, kv_lens, page_table,
        q_starts, kv_starts, kv_positions, max_q_len, out_dtype, out_scale, return_lse, return_amax, out, tuning,
    )  # fmt: skip
