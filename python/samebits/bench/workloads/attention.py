"""Attention, beside cuDNN, FlashAttention-3 and its own plain form."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import samebits as sb
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads import attention_backward
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload


class Requests(NamedTuple):
    """`batch` sequences, each with its last `queries` tokens attending to its `keys`."""

    batch: int
    queries: int
    keys: int

    @property
    def name(self) -> str:
        return f"B{self.batch}" + f" Q{self.queries}" * (1 < self.queries < self.keys)


Formats = Literal["BF16", "FP8", "MXFP8", "FP8 cache"]

# Those of Q, and of K and V
_FORMATS: dict[Formats, tuple[str | None, str | None]] = {
    "BF16": (None, None),
    "FP8": ("fp8_tensor", "fp8_tensor"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "FP8 cache": (None, "fp8_tensor"),
}


@dataclass(frozen=True)
class Attention(Workload):
    """One call with BF16 output. Requests of several sizes need `packed`."""

    requests: tuple[Requests, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    formats: Formats = "BF16"
    packed: bool = False  # Q is, and so are K and V unless they are paged
    page: int | None = None
    softcap: float | None = None

    operator = "attention"
    scratch_owner = "Attention"

    @property
    def name(self) -> str:
        heads = f"H{self.heads}/{self.kv_heads}"
        first, *others = self.requests
        features = {
            "causal": self.causal and not others,
            "packed": self.packed and not others,
            f"page {self.page}": self.page,
            "softcap": self.softcap,
            self.formats: self.formats not in ("BF16", "FP8"),
        }
        shape = f"mixed {heads}" if others else f"{first.name} {heads} S{first.keys}"
        return " ".join([shape, f"D{self.dim}", *(feature for feature, present in features.items() if present)])

    @property
    def fp8(self) -> bool:
        return self.formats != "BF16"

    @property
    def decodes(self) -> bool:
        return all(each.queries == 1 for each in self.requests)

    @property
    def most_sets(self) -> int:
        return 64 if self.decodes else 16

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys."""
        return [(each.queries, each.keys) for each in self.requests for _ in range(each.batch)]

    @property
    def pages(self) -> list[int]:
        """Each sequence's pages."""
        return [math.ceil(keys / self.page) for _, keys in self.lengths] if self.page else []

    @property
    def multiply_adds(self) -> int:
        """A causal mask hides half of a square, as in FlashAttention's figures."""
        return self.heads * self.dim * sum(q * (2 * k - q * self.causal) for q, k in self.lengths)

    @property
    def inputs(self) -> tuple[Input, ...]:
        queries, keys = zip(*self.lengths, strict=True)
        q_rows, kv_rows = ((sum(each),) if self.packed else (len(each), each[0]) for each in (queries, keys))
        kv = (*((sum(self.pages), self.page) if self.page else kv_rows), self.kv_heads, self.dim)
        q_format, kv_format = _FORMATS[self.formats]
        return Input((*q_rows, self.heads, self.dim), q_format), Input(kv, kv_format), Input(kv, kv_format, axis=-3)

    @property
    def dense(self) -> Attention:
        """The same shape with no feature, in BF16 or per-tensor FP8."""
        return Attention(self.requests, self.heads, self.kv_heads, self.dim, self.causal, "FP8" if self.fp8 else "BF16")

    @property
    def plain(self) -> tuple[Attention, ...]:
        """The calls that show what this one's features cost: a mixed call's parts, and else the dense call."""
        if len(self.requests) == 1:
            return (self.dense,)
        return tuple(replace(self, requests=(each,), packed=False) for each in self.requests)

    def options(self, device: str) -> dict[str, Any]:
        """Pages lie in the pool in a random order."""
        indices = functools.partial(torch.as_tensor, dtype=torch.int32, device=device)
        queries, keys = zip(*self.lengths, strict=True)
        options: dict[str, Any] = {"causal": self.causal}
        if self.softcap:
            options["softcap"] = self.softcap
        if self.packed:
            options |= {"q_offsets": indices([0, *itertools.accumulate(queries)]), "max_q_len": max(queries)}
        if self.page:
            ids = torch.randperm(sum(self.pages), generator=torch.Generator().manual_seed(0))
            table = torch.nn.utils.rnn.pad_sequence(list(ids.split(self.pages)), batch_first=True)  # type: ignore[no-untyped-call]
            options |= {"page_table": indices(table), "kv_lens": indices(keys)}
        elif self.packed:
            options["kv_offsets"] = indices([0, *itertools.accumulate(keys)])
        return options

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """The worst row counts, and a row is a token with all its heads."""
        return super().reference(operands, options).flatten(-2)

    @property
    def tolerance(self) -> float:
        return 6e-2 if self.inputs[0].format else 1e-2

    @property
    def peers(self) -> Mapping[str, Peer]:
        """cuDNN, on the dense form of the shape. Decoding has it only in BF16."""
        if len(self.requests) > 1:
            return {}
        name, dense = ("cuDNN BF16", replace(self.dense, formats="BF16")) if self.decodes else ("cuDNN", self.dense)
        return {name: Peer(functools.partial(cudnn_fp8 if dense.fp8 else cudnn_bf16, causal=self.causal), on=dense)}


def prefill(batch: int, heads: int, kv_heads: int, length: int, dim: int, **options: Any) -> Attention:
    """Self-attention over `batch` sequences of `length` tokens."""
    return Attention((Requests(batch, length, length),), heads, kv_heads, dim, **options)


def decode(batch: int, heads: int, kv_heads: int, length: int, dim: int, **options: Any) -> Attention:
    """One query for each of `batch` caches of `length` keys."""
    return Attention((Requests(batch, 1, length),), heads, kv_heads, dim, **options)


def cudnn_bf16(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> torch.Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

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

# Batch, heads, KV heads, length, D, causal: FlashAttention-3 of August 2026, in BF16 and in FP8
_PREFILLS = {
    (1, 8, 2, 128, 128, False): (7.5, 7.2),
    (1, 8, 2, 2048, 128, False): (30.8, 25.6),
    (1, 8, 2, 2048, 128, True): (29.2, 26.6),
    (1, 8, 2, 4096, 128, False): (99.2, 78.9),
    (16, 32, 8, 1024, 128, True): (265.0, 245.0),
    (4, 32, 8, 4096, 128, False): (1507.0, 1177.0),
    (4, 32, 8, 4096, 128, True): (789.0, 637.0),
    (1, 32, 8, 16384, 128, False): (5771.0, 4418.0),
    (1, 32, 8, 16384, 128, True): (2882.0, 2192.0),
    (1, 16, 2, 16384, 256, False): (5356.0, 3440.0),
    (1, 16, 2, 16384, 256, True): (2668.0, 1719.0),
    (4, 64, 8, 4096, 64, True): (1105.0, 1015.0),
    (16, 16, 16, 1024, 80, False): (207.0, 196.0),
}

# Batch, heads, KV heads, length, D: the same, on a cache that is not paged
_DECODES = {
    (1, 32, 8, 32768, 128): (53.8, 33.5),
    (16, 32, 8, 8192, 128): (177.0, 95.9),
    (128, 32, 8, 4096, 128): (699.0, 367.0),
    (1, 16, 2, 32768, 256): (35.4, 26.0),
    (64, 16, 2, 8192, 256): (351.0, 182.0),
}
_PAGES = 16, 128

_PROMPTS = prefill(4, 32, 8, 4096, 128, causal=True)
_STEP = decode(16, 32, 8, 8192, 128)
# A prefill, a chunk of a longer prefill, and many decodes
_MIXED = replace(_PROMPTS, requests=(Requests(1, 2048, 2048), Requests(1, 512, 8192), Requests(64, 1, 4096)))
_FEATURES = (
    replace(_PROMPTS, packed=True),
    replace(_PROMPTS, page=16),
    replace(_PROMPTS, page=24),
    replace(_PROMPTS, softcap=30.0),
    replace(_STEP, page=1),
    replace(_STEP, page=24),
    replace(_MIXED, packed=True, page=16),
)
_FP8_FEATURES = (
    replace(_PROMPTS, formats="MXFP8"),
    replace(_PROMPTS, formats="MXFP8", causal=False),
    *(replace(row, formats="FP8") for row in _FEATURES),
    replace(_STEP, formats="FP8 cache", page=16),
)


def _prefill_group(title: str, formats: Formats, *, floor: Target, goal: Target) -> Group:
    fa3 = {
        prefill(*shape[:-1], causal=shape[-1], formats=formats): times[formats == "FP8"]
        for shape, times in _PREFILLS.items()
    }
    wide = tuple(row for row in fa3 if row.dim == 128)
    cpu_rows = (prefill(1, 8, 2, 512, 128, causal=True, formats=formats),)
    return Group(
        title, tuple(fa3), floor, goal, {"D = 128": Subset(wide)}, {"FA3": dict(fa3.items())}, cpu_rows=cpu_rows
    )


def _decode_group(title: str, formats: Formats) -> Group:
    fa3 = {
        decode(*shape, page=page, formats=formats): times[formats == "FP8"]
        for shape, times in _DECODES.items()
        for page in _PAGES
    }
    by_page = {f"page {page}": Subset(tuple(row for row in fa3 if row.page == page)) for page in _PAGES}
    floor, goal = Target(0.9, ("FA3",)), Target(1.1, ("FA3",))
    return Group(title, tuple(fa3), floor, goal, by_page, {"FA3": dict(fa3.items())}, memory_bound=True)


GROUPS = {
    "prefill-bf16": _prefill_group(
        "Attention prefill, BF16", "BF16", floor=Target(1.0, ("cuDNN",)), goal=Target(1.05, ("FA3",))
    ),
    "prefill-fp8": _prefill_group(
        "Attention prefill, FP8", "FP8", floor=Target(0.9, ("cuDNN",)), goal=Target(1.15, ("cuDNN", "FA3"))
    ),
    "decode-bf16": _decode_group("Paged decode, BF16", "BF16"),
    "decode-fp8": _decode_group("Paged decode, FP8", "FP8"),
    "features-bf16": Group("Attention's features, BF16", _FEATURES),
    "features-fp8": Group("Attention's features, FP8", _FP8_FEATURES),
    **attention_backward.GROUPS,
}

# FP8 attention's error against context length: the keys, and the limit for each mean of V
ERROR_KEYS = tuple(4**power for power in range(4, 11))
ERROR_LIMITS = {1: 1.5e-2, 0: 3e-2}
