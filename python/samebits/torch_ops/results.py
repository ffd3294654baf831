"""The operators' fake kernels: empty results of the right shapes and types. Only the real call checks its arguments.

Each function takes the call's arguments by name, and gives every result, with `None` for one that wasn't asked for.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from samebits import Activation, Quantized
from samebits._quantized import _FP4_FORMATS, _check_format

Results: TypeAlias = tuple[torch.Tensor | None, ...]
Operand: TypeAlias = torch.Tensor | Quantized

_GATED = ("swiglu", "geglu", "geglu_tanh")
_BLOCKS = {"fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
_SCALE_TYPES = {"mxfp8": torch.uint8, "mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}


def _data(x: Operand) -> torch.Tensor:
    return x.data if isinstance(x, Quantized) else x


def _decoded(x: Operand, shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    """By default a result has the type of a 16-bit operand, else BF16."""
    data = _data(x)
    return data.new_empty(shape, dtype=dtype or (data.dtype if data.element_size() == 2 else torch.bfloat16))


def _width(columns: int, function: Activation | None) -> int:
    return columns // 2 if function is not None and function.kind in _GATED else columns


def _quantized(x: torch.Tensor, format: str, axis: int, element: torch.dtype) -> Results:
    _check_format(format)
    data, scale = list(x.shape), [] if format == "fp8_tensor" else list(x.shape)
    if format == "fp8_row":
        scale[axis] = 1
    elif block := _BLOCKS.get(format):
        for along in (-2, -1) if format == "fp8_128x128" else (axis,):
            scale[along] = (scale[along] + block - 1) // block
    if format in _FP4_FORMATS:
        data[axis], element = data[axis] // 2, torch.uint8
    return (
        x.new_empty(data, dtype=element),
        x.new_empty(scale, dtype=_SCALE_TYPES.get(format, torch.float32)),
        x.new_empty((), dtype=torch.float32) if format == "nvfp4" else None,
    )


def quantize(x: torch.Tensor, format: str, axis: int, element: str, **_: Any) -> Results:
    return _quantized(x, format, axis, torch.float8_e5m2 if element == "e5m2" else torch.float8_e4m3fn)


def dequantize(x: Quantized, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return (_data(x).new_empty(x.shape, dtype=out_dtype or torch.float32),)


def gemm(
    a: Operand,
    b: Operand,
    activation: Activation | None,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    **others: Any,
) -> Results:
    """Also `grouped_gemm`, in which the leading axis of `b` counts the groups."""
    batch = () if "offsets" in others else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    out = _decoded(a, (*batch, a.shape[-2], _width(b.shape[-2], activation)), out_dtype)
    return (
        (out, None, None) if out_format is None else _quantized(out, out_format, -1, out_dtype or torch.float8_e4m3fn)
    )


def moe(x: Operand, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return (_decoded(x, x.shape, out_dtype),)


def attention(
    q: Operand, v: Operand, out_dtype: torch.dtype | None, return_lse: bool, return_amax: bool, **_: Any
) -> Results:
    return (
        _decoded(q, (*q.shape[:-1], v.shape[-1]), out_dtype),
        _decoded(q, q.shape[:-1], torch.float32) if return_lse else None,
        _decoded(q, (), torch.float32) if return_amax else None,
    )


def gdn(v: torch.Tensor, **_: Any) -> Results:
    return (v.new_empty(v.shape),)


def like_x(x: torch.Tensor, out_dtype: torch.dtype | None = None, **_: Any) -> Results:
    return (x.new_empty(x.shape, dtype=out_dtype),)


def scan(x: torch.Tensor, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return like_x(x, out_dtype or (torch.int64 if x.dtype == torch.bool else None))


def rms_norm(x: torch.Tensor, residual: torch.Tensor | None, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return *like_x(x, out_dtype), None if residual is None else residual.new_empty(x.shape)


def activation(x: torch.Tensor, kind: Activation, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return (x.new_empty((*x.shape[:-1], _width(x.shape[-1], kind)), dtype=out_dtype),)


def log_softmax(x: torch.Tensor, index: torch.Tensor | None, out_dtype: torch.dtype | None, **_: Any) -> Results:
    return (x.new_empty(x.shape if index is None else x.shape[:-1], dtype=out_dtype),)


def top_k(x: torch.Tensor, k: int, index_dtype: torch.dtype, **_: Any) -> Results:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=index_dtype)


def sample(logits: torch.Tensor, return_logprobs: bool, index_dtype: torch.dtype, **_: Any) -> Results:
    shape = logits.shape[:-1]
    tokens = logits.new_empty(shape, dtype=index_dtype)
    return tokens, logits.new_empty(shape, dtype=torch.float32) if return_logprobs else None
