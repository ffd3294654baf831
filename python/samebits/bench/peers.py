"""The libraries that we are timed against. Each takes our operands, and returns its result in our layout."""

import functools
import importlib
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits as sb


def cublas_bf16(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.matmul(a, b.T)


def cublas_fp8(a: sb.Quantized, b: sb.Quantized) -> torch.Tensor:
    return torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, out_dtype=torch.bfloat16, use_fast_accum=False)


def cudnn_bf16(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def cudnn_fp8(
    q: sb.Quantized, k: sb.Quantized, v: sb.Quantized, *, causal: bool, out_scale: torch.Tensor | None = None
) -> torch.Tensor:
    """Writes FP8, the only output that cuDNN has for FP8 inputs on Hopper."""
    return _cudnn_fp8_plan(q.data.shape, k.data.shape, causal, q.data.device)(q, k, v, out_scale)


class _CudnnFp8Plan:
    """cuDNN's FP8 attention for one shape of contiguous `[B, S, H, D]` operands. PyTorch has no way in to it."""

    def __init__(self, q_shape: torch.Size, kv_shape: torch.Size, causal: bool, device: torch.device) -> None:
        cudnn = importlib.import_module("cudnn")  # nvidia-cudnn-frontend; here, so that only this peer needs it

        fp8, fp32 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
        self._set_stream = cudnn.set_stream
        self._handle = cudnn.create_handle()
        self._graph = graph = cudnn.pygraph(
            io_data_type=fp8, intermediate_data_type=fp32, compute_data_type=fp32, handle=self._handle
        )

        def heads_first(shape: torch.Size) -> dict[str, list[int]]:
            b, s, h, d = shape
            return {"dim": [b, h, s, d], "stride": [s * h * d, d, h * d, 1]}

        def declare_output(port: Any, dtype: Any, dim: list[int], stride: list[int]) -> None:
            port.set_output(True).set_dim(dim).set_stride(stride).set_data_type(dtype)

        scalar = {"dim": [1, 1, 1, 1], "stride": [1, 1, 1, 1]}
        operands = [graph.tensor(**heads_first(shape), data_type=fp8) for shape in (q_shape, kv_shape, kv_shape)]
        scales = [graph.tensor(**scalar, data_type=fp32) for _ in range(6)]
        out, _, *amaxes = graph.sdpa_fp8(
            *operands, *scales, attn_scale=q_shape[-1] ** -0.5, use_causal_mask=causal, generate_stats=False
        )
        declare_output(out, fp8, **heads_first(q_shape))
        for amax in amaxes:
            declare_output(amax, fp32, **scalar)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

        self._ports = [*operands, *scales, *amaxes, out]
        self._p_scales = [torch.tensor(value, device=device) for value in (1 / 256, 256.0)]  # the descale comes first
        self._one = torch.tensor(1.0, device=device)
        self._amaxes = [torch.tensor(0.0, device=device) for _ in amaxes]
        self._workspace = torch.empty(max(1, graph.get_workspace_size()), dtype=torch.uint8, device=device)

    def __call__(
        self, q: sb.Quantized, k: sb.Quantized, v: sb.Quantized, out_scale: torch.Tensor | None
    ) -> torch.Tensor:
        out = torch.empty_like(q.data)
        scales = [q.scale, k.scale, v.scale, *self._p_scales, self._one if out_scale is None else out_scale]
        tensors = [q.data, k.data, v.data, *scales, *self._amaxes, out]
        self._set_stream(self._handle, torch.cuda.current_stream().cuda_stream)
        self._graph.execute(dict(zip(self._ports, tensors, strict=True)), self._workspace, handle=self._handle)
        return out


_cudnn_fp8_plan = functools.cache(_CudnnFp8Plan)
