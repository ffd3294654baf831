"""`plan` for each operator, from shapes and type names such as "bfloat16". The arrays count as dense and aligned."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

from samebits._frameworks import ArraySpec, dtype_name
from samebits.ops import activation as activations
from samebits.ops import attention, conv, gdn, gemm, moe, quantize, rms_norm, sample, scan, softmax, top_k
from samebits.ops.options import Activation, Tuning, activated_width
from samebits.ops.quantize import Quantized, quantized_results
from samebits.runtime.machine import Kernel
from samebits.runtime.planning import Plan, plan

Shape: TypeAlias = Sequence[int]
_Arguments = ParamSpec("_Arguments")


def _kernels(query: Callable[_Arguments, Plan]) -> Callable[_Arguments, list[Kernel]]:
    return functools.wraps(query)(lambda *args, **options: query(*args, **options).kernels)


def _workspace_bytes(query: Callable[_Arguments, Plan]) -> Callable[_Arguments, int]:
    return functools.wraps(query)(lambda *args, **options: query(*args, **options).workspace_bytes)


def _operand(shape: Shape, dtype: str, format: str | None = None, axis: int = -1, transposed: bool = False) -> Any:
    """`shape` is that of the values. An FP4 format decides the data's type."""
    if format is None and not dtype_name(dtype).startswith("float8"):
        data, scale, global_scale = ArraySpec(shape, dtype), None, None
    else:
        data, scale, global_scale = quantized_results(shape, format or "fp8_tensor", axis, dtype)  # type: ignore[assignment]
    if transposed:
        *batch, rows, columns = data.shape
        strides = [rows * columns * math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
        data = ArraySpec(data.shape, data.dtype, (*strides, 1, rows))
    return Quantized(data, scale, format or "fp8_tensor", axis=axis, global_scale=global_scale) if scale else data


def _indices(*shape: int) -> ArraySpec:
    return ArraySpec(shape, "int32")


def _gemm(
    a_shape: Shape,
    b_shape: Shape,
    dtype: str,
    *,
    b_dtype: str | None = None,
    out_dtype: str | None = None,
    b_transposed: bool = False,
    a_format: str | None = None,
    b_format: str | None = None,
    activation: str | Activation | None = None,
    residual_dtype: str | None = None,
    out_format: str | None = None,
    measure: bool = True,
    grouped: bool = False,
    tuning: Tuning | None = None,
    arch: str | None = None,
) -> Plan:
    """Asks about `gemm`, or if `grouped` then about `grouped_gemm`.

    Shapes are those of the values. `b_dtype` defaults to `dtype`, and an FP4 format overrides its operand's type.
    `b_transposed` says that `b [..., N, K]` is a view of a dense `[..., K, N]` array. An FP8 operand's format defaults
    to "fp8_tensor". `residual_dtype` says that there is a dense residual. `measure` is false if `quantize_scale` is
    given.
    """
    operands = [_operand(a_shape, dtype, a_format), _operand(b_shape, b_dtype or dtype, b_format, -1, b_transposed)]
    options: dict[str, Any] = {"activation": activation, "tuning": tuning}
    function = gemm.grouped_gemm if grouped else gemm.gemm
    if grouped:
        operands.append(_indices(b_shape[0] + 1))

    if residual_dtype:
        kind = Activation(activation) if isinstance(activation, str) else activation
        options["residual"] = ArraySpec((*a_shape[-2:-1], activated_width(b_shape[-2], kind)), residual_dtype)
    if out_format and not measure:
        options["quantize_scale"] = 1.0
    return plan(function, *operands, **options, out_dtype=out_dtype, out_format=out_format, arch=arch)


def _moe(
    ids_shape: Shape,
    w_gate_up_shape: Shape,
    w_down_shape: Shape,
    dtype: str,
    *,
    w_dtype: str | None = None,
    x_format: str | None = None,
    w_format: str | None = None,
    w_transposed: bool = False,
    activation: str | Activation | None = "swiglu",
    hidden_scale: bool = False,
    ids_dtype: str = "int64",
    out_dtype: str | None = None,
    arch: str | None = None,
) -> Plan:
    """Asks about `moe`, for ids of `[tokens, top_k]`.

    The types and formats of `x` and of both weights are given as for `gemm_kernels`. `hidden_scale` says that the call
    has one.
    """
    shapes = w_gate_up_shape, w_down_shape
    weights = [_operand(shape, w_dtype or dtype, w_format, -1, w_transposed) for shape in shapes]
    x = _operand((*ids_shape[:1], *w_gate_up_shape[-1:]), dtype, x_format)
    routing = ArraySpec(ids_shape, ids_dtype), ArraySpec(ids_shape, "float32")
    scale = 1.0 if hidden_scale else None
    return plan(
        moe.moe, x, *weights, *routing, activation=activation, hidden_scale=scale, out_dtype=out_dtype, arch=arch
    )


def _attention(
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    dtype: str,
    *,
    k_dtype: str | None = None,
    v_dtype: str | None = None,
    out_dtype: str | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    sequences: int | None = None,
    max_pages: int | None = None,
    mxfp8: bool = False,
    head_scales: bool = False,
    arch: str | None = None,
) -> Plan:
    """Asks about `attention`, under any mask.

    `k_dtype` and `v_dtype` default to `dtype`. A shape of three axes is packed, and a packed `q` needs the number of
    `sequences`. `max_pages`, the width of the page table, says that `k` and `v` are paged. `mxfp8` says that the FP8
    operands have that format, and `head_scales` that an FP8 `q` has a scale for each head.
    """
    count = q_shape[0] if sequences is None and len(q_shape) == 4 else sequences
    if count is None or count < 0 or (len(q_shape) == 4 and count != q_shape[0]):
        raise ValueError(
            f"sequences is {sequences} and q_shape is {list(q_shape)}; it must be the number of sequences, which a "
            "packed q needs"
        )
    q, k, v = (
        _operand(shape, own, "mxfp8", axis) if mxfp8 and dtype_name(own).startswith("float8") else _operand(shape, own)
        for shape, own, axis in ((q_shape, dtype, -1), (k_shape, k_dtype or dtype, -1), (v_shape, v_dtype or dtype, -3))
    )
    if head_scales:
        q = Quantized(ArraySpec(q_shape, dtype), ArraySpec(q_shape[-2:-1], "float32"), "fp8_tensor")
    # Keys that start within a tile may reach into one more, so the answer holds with or without positions.
    options: dict[str, Any] = {"kv_positions": _indices(count), "out_dtype": out_dtype, "softcap": softcap}
    for name, shape in ("q_offsets", q_shape), ("kv_offsets", k_shape):
        options[name] = _indices(count + 1) if len(shape) == 3 else None
    if max_pages is not None:
        options |= {"page_table": _indices(count, max_pages), "kv_lens": _indices(count)}
    return plan(attention.attention, q, k, v, **options, return_lse=return_lse, arch=arch)


def _gdn(
    function: Callable[..., Any],
    q_shape: Shape,
    v_shape: Shape,
    types: tuple[str, str],
    count: int | None,
    **options: Any,
) -> Plan:
    if len(q_shape) != len(v_shape) or len(q_shape) not in (3, 4):
        raise ValueError(f"q_shape is {list(q_shape)} and v_shape is {list(v_shape)}; both must have 3 or 4 axes")
    if len(q_shape) == 4:
        count = q_shape[0]
    elif count is None:
        raise TypeError("sequences is None; packed shapes need their number")
    else:
        options["offsets"] = _indices(count + 1)
    if options.pop("snapshots", False):
        options["snapshot_slots"] = _indices(count, q_shape[-3])
    q, v, gates = (ArraySpec(shape, types[0]) for shape in (q_shape, v_shape, v_shape[:-1]))
    return plan(function, q, q, v, gates, gates, ArraySpec((count, *v_shape[-2:], q_shape[-1]), types[1]), **options)


def _quantize(
    shape: Shape, dtype: str, *, format: str = "fp8_tensor", axis: int = -1, element: str = "e4m3", measure: bool = True
) -> Plan:
    """Asks about `quantize`. `measure` is false if the scale is given."""
    scale = None if measure else 1.0
    return plan(quantize.quantize, ArraySpec(shape, dtype), format, axis=axis, scale=scale, element=element)


def _scan(shape: Shape, dtype: str, *, offsets: bool = False, keys: bool = False, **options: Any) -> Plan:
    """Asks about `scan`, whose other options it takes. `offsets` and `keys` say if the call has them."""
    cuts, labels = _indices(2) if offsets else None, _indices(*shape) if keys else None
    return plan(scan.scan, ArraySpec(shape, dtype), offsets=cuts, keys=labels, **options)


gemm_kernels, gemm_workspace_bytes = _kernels(_gemm), _workspace_bytes(_gemm)
attention_kernels, attention_workspace_bytes = _kernels(_attention), _workspace_bytes(_attention)
# The kernels are those for any size, so these queries take no shape for the tokens.
moe_kernels, moe_workspace_bytes = _kernels(functools.partial(_moe, (1, 1))), _workspace_bytes(_moe)
quantize_kernels, quantize_workspace_bytes = _kernels(functools.partial(_quantize, (2, 2))), _workspace_bytes(_quantize)
scan_kernels, scan_workspace_bytes = _kernels(functools.partial(_scan, (2,))), _workspace_bytes(_scan)


def gdn_decode_kernels(
    q_shape: Shape, v_shape: Shape, dtype: str, state_dtype: str, *, snapshots: bool = False
) -> list[Kernel]:
    return _gdn(gdn.gdn_decode, q_shape, v_shape, (dtype, state_dtype), 1, snapshots=snapshots).kernels


def gdn_prefill_kernels(
    q_shape: Shape, v_shape: Shape, dtype: str, state_dtype: str, *, arch: str | None = None
) -> list[Kernel]:
    return _gdn(gdn.gdn_prefill, q_shape, v_shape, (dtype, state_dtype), 1, arch=arch).kernels


def gdn_prefill_workspace_bytes(q_shape: Shape, v_shape: Shape, *, sequences: int | None = None) -> int:
    """Packed shapes need `sequences`."""
    return _gdn(gdn.gdn_prefill, q_shape, v_shape, ("bfloat16", "float32"), sequences).workspace_bytes


def causal_conv1d_kernels(
    channels: int,
    width: int,
    dtype: str,
    *,
    weight_dtype: str | None = None,
    activation: str | None = None,
    history: int | None = None,
) -> list[Kernel]:
    """`history` is the state's last extent."""
    x, weight = ArraySpec((2, 2, channels), dtype), ArraySpec((channels, width), weight_dtype or dtype)
    state = ArraySpec((2, channels, width - 1 if history is None else history), dtype)
    return plan(conv.causal_conv1d, x, weight, state, activation=activation).kernels


def row_kernels(
    operator: str,
    length: int,
    dtype: str,
    *,
    out_dtype: str | None = None,
    weight_dtype: str | None = None,
    gate_dtype: str | None = None,
    residual_dtype: str | None = None,
    activation: str | Activation | None = None,
    index: bool = False,
    k: int = 1,
) -> list[Kernel]:
    """Every kernel that a row operator, such as "rms_norm" or "sample", may run on any number of dense rows.

    A type for the weight, gate or residual says that `rms_norm` has one, and `index` that `log_softmax` has one.
    """
    x, weight, gate, residual = (
        own and ArraySpec((length,), own) for own in (dtype, weight_dtype, gate_dtype, residual_dtype)
    )
    calls: dict[str, Callable[[], Any]] = {
        "rms_norm": lambda: rms_norm.rms_norm(x, weight, gate=gate, residual=residual, out_dtype=out_dtype),
        "activation": lambda: activations.activation(x, activation, out_dtype=out_dtype),  # type: ignore[arg-type]
        "softmax": lambda: softmax.softmax(x, out_dtype=out_dtype),
        "log_softmax": lambda: softmax.log_softmax(x, index=_indices() if index else None, out_dtype=out_dtype),
        "top_k": lambda: top_k.top_k(x, k),
        "sample": lambda: sample.sample(x, 0, 0),
    }
    if operator not in calls:
        raise ValueError(f"operator is {operator!r}; it must be one of {', '.join(map(repr, calls))}")
    return plan(calls[operator]).kernels
