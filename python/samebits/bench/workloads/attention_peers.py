"""Other libraries' attention, on the operands of ours."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import samebits as sb
from samebits.bench.lazy import torch


def fa3_arguments(q: Any, k: Any, v: Any, *, causal: bool, **paging: torch.Tensor) -> Sequence[Any]:
    """For FlashAttention-3 as vLLM ships it, which takes packed tokens and a scale for each sequence and KV head."""
    function = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func
    operands = {"q": q, "k": k, "v": v}
    data = {name: x.data if isinstance(x, sb.Quantized) else x for name, x in operands.items()}
    (batch, queries), (_, keys, kv_heads, _) = data["q"].shape[:2], data["k"].shape
    starts = torch.arange(batch + 1, dtype=torch.int32, device=data["q"].device)
    arguments = data | {"q": data["q"].flatten(0, 1), "cu_seqlens_q": starts * queries, "max_seqlen_q": queries}
    if paging:
        table = paging["page_table"]
        arguments |= {"block_table": table, "seqused_k": paging["kv_lens"], "max_seqlen_k": table.shape[1] * keys}
    else:
        arguments |= {name: data[name].flatten(0, 1) for name in "kv"}
        arguments |= {"cu_seqlens_k": starts * keys, "max_seqlen_k": keys}
    for name, x in operands.items():
        if isinstance(x, sb.Quantized):
            arguments[f"{name}_descale"] = x.scale.expand(batch, kv_heads)
    return function, arguments | {"causal": causal, "fa_version": 3}


def fa3(function: Any, arguments: dict[str, Any]) -> torch.Tensor:
    return function(**arguments)  # type: ignore[no-any-return]


def sdpa(backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> torch.Tensor:
    """PyTorch's attention by one of its back ends: "CUDNN_ATTENTION", or "FLASH_ATTENTION" for FlashAttention-2."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(getattr(SDPBackend, backend)):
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
