"""Dense and grouped matrix products. See docs/gemm.md."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Activation, Tuning, activated_width
from samebits.ops.quantize import Quantized, quantized_results, result_dtype
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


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
    workspace: Array | None = None,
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
        workspace: A dense array of any type to use as scratch memory on a GPU. By default the framework allocates it.
    """
    return routed("gemm")(
        a, b, alpha, bias, activation, residual, out_dtype, out_format, quantize_scale, out, tuning, workspace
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
    workspace: Array | None = None,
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
    return routed("grouped_gemm")(
        a, b, offsets, alpha, bias, activation, residual, out_dtype, out_format, quantize_scale, out, tuning, workspace
    )


def merged_gemm(
    a: Array | Quantized,
    first: Array | Quantized,
    second: Array | Quantized,
    third: Array | Quantized | None = None,
    *,
    first_bias: Array | None = None,
    second_bias: Array | None = None,
    third_bias: Array | None = None,
    activation: str | Activation | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Array:
    """Computes `gemm` with two or three matrices, bit for bit as if they were stacked along N, and without a copy.

    It is one launch under a gated activation, and otherwise wherever that is faster. Formats, and the arguments not
    listed here, are those of `gemm`.

    Args:
        a: `[M, K]`.
        first: `[N, K]`. Each matrix has its own N, scales and bias.
        activation: A gated kind takes two matrices of one shape, type and format, both with a bias or neither: the
            gates, and the up values. It is not interleaved.
    """
    return routed("merged_gemm")(
        a, first, second, third, first_bias, second_bias, third_bias, activation, out_dtype, out, tuning, workspace
    )


def gemm_forward(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array | None = None,
    *,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    residual: Array | None = None,
    out_dtype: DType | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> tuple[Array, Array]:
    """Returns what `gemm` does, or with `offsets` `grouped_gemm`, and from the same launch the pre-activation.

    That is `alpha * a @ b.mT + bias`, for `activation_backward`: in FP16 if `a` is, else in BF16. Its gates come before
    its up values, also if those of `b` are interleaved.
    """
    out, preactivation = routed("gemm_forward")(
        a, b, offsets, alpha, bias, activation, residual, out_dtype, tuning, workspace
    )
    return out, preactivation


def merged_gemm_forward(
    a: Array | Quantized,
    first: Array | Quantized,
    second: Array | Quantized,
    third: Array | Quantized | None = None,
    *,
    first_bias: Array | None = None,
    second_bias: Array | None = None,
    third_bias: Array | None = None,
    activation: str | Activation | None = None,
    out_dtype: DType | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> tuple[Array, Array]:
    """Returns what `merged_gemm` does, and the pre-activation as `gemm_forward` does."""
    out, preactivation = routed("merged_gemm_forward")(
        a, first, second, third, first_bias, second_bias, third_bias, activation, out_dtype, tuning, workspace
    )
    return out, preactivation


@results_of(merged_gemm)
def _merged_results(a: Any, activation: Activation | None, out_dtype: DType | None, **others: Any) -> Results:
    columns = sum([others[name].shape[0] for name in ("first", "second", "third") if others[name] is not None])
    return (ArraySpec((a.shape[0], activated_width(columns, activation)), result_dtype(a, out_dtype)),)


@results_of(merged_gemm_forward, names=("result", "preactivation"))
def _merged_forward_results(**arguments: Any) -> Results:
    return *_merged_results(**arguments), *_merged_results(**arguments | {"activation": None, "out_dtype": None})


def _leading_shape(a: Any, b: Any, offsets: Array | None) -> tuple[int, ...]:
    """That of the result, less its last axis. With offsets, the leading axis of `b` counts the groups."""
    of_b = b.shape[:-2] if offsets is None else ()
    pairs = itertools.zip_longest(reversed(a.shape[:-2]), reversed(of_b), fillvalue=1)
    return *reversed([second if first == 1 else first for first, second in pairs]), a.shape[-2]


@results_of(gemm_forward, names=("result", "preactivation"))
def _forward_results(a: Any, b: Any, **others: Any) -> Results:
    kept = ArraySpec((*_leading_shape(a, b, others["offsets"]), b.shape[-2]), result_dtype(a, None))
    return _results(a, b, out_format=None, **others)[0], kept


def _assemble(arguments: Mapping[str, Any], arrays: Sequence[Array]) -> Any:
    data, scale, global_scale = arrays
    format = arguments["out_format"]
    return data if format is None else Quantized(data, scale, format, global_scale=global_scale)


@results_of(gemm, grouped_gemm, names=("out", "out", "out"), assemble=_assemble)  # the parts of a Quantized
def _results(a: Any, b: Any, activation: Activation | None, out_dtype: DType | None, **others: Any) -> Results:
    shape = (*_leading_shape(a, b, others.get("offsets")), activated_width(b.shape[-2], activation))
    if others["out_format"] is None:
        return ArraySpec(shape, result_dtype(a, out_dtype)), None, None
    return quantized_results(shape, others["out_format"], -1, out_dtype or "float8_e4m3fn")
