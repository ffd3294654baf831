"""Grouped GEMM beside PyTorch and DeepGEMM, and a whole layer of experts beside Transformers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import samebits as sb
from samebits import runtime
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import PLAIN, Group, Peer, Subset, Target, Workload
from samebits.bench.workloads.gemm import deepgemm_operands
from samebits.bench.workloads.models import forward

BATCHED_BYTES = 8 << 30  # Transformers' batched_mm copies an expert's weights for each pair: more is not tried


@dataclass(frozen=True)
class Grouped(Workload):
    """`[rows, k]` against `[experts, n, k]` with BF16 output. Rows are routed uniformly at random."""

    experts: int
    rows: int
    n: int
    k: int
    fp8: bool = False  # with scales for each 1 x 128 of `a` and 128 x 128 of `b`
    activation: str | None = None
    operator = "grouped_gemm"

    @property
    def name(self) -> str:
        return f"{'FP8' if self.fp8 else 'BF16'} E{self.experts} {self.rows}x{self.n}x{self.k}"

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.n * self.k

    @property
    def inputs(self) -> tuple[Input, ...]:
        a, b = ("fp8_1x128", "fp8_128x128") if self.fp8 else (None, None)
        return Input((self.rows, self.k), a), Input((self.experts, self.n, self.k), b)

    def options(self, device: str) -> dict[str, Any]:
        routes = torch.randint(self.experts, (self.rows,), generator=torch.Generator().manual_seed(0))
        offsets = torch.bincount(routes + 1, minlength=self.experts + 1).cumsum(0)
        return {"offsets": offsets.to(device, torch.int32), "activation": self.activation}

    @property
    def peers(self) -> Mapping[str, Peer]:
        if self.fp8:
            return {"DeepGEMM": Peer(_deepgemm_grouped, prepare=_padded, finish=_unpadded)}
        return {"PyTorch": Peer(_pytorch_grouped, prepare=lambda a, b, offsets, **_: (a, b.mT, offsets[1:].clone()))}

    @property
    def plain(self) -> tuple[Workload, ...]:
        return (replace(self, activation=None),) if self.activation else ()


def _pytorch_grouped(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.grouped_mm(a, b, offs=ends)


def _padded_layout(offsets: torch.Tensor) -> torch.Tensor:
    """Each row's expert, once every expert's rows are padded as DeepGEMM wants them. Padding has -1."""
    alignment = importlib.import_module("deep_gemm").get_mk_alignment_for_contiguous_layout()
    experts = [
        each for expert, n in enumerate(offsets.diff().tolist()) for each in [expert] * n + [-1] * (-n % alignment)
    ]
    return offsets.new_tensor(experts)


def _padded(a: sb.Quantized, b: sb.Quantized, offsets: torch.Tensor, **_: Any) -> Sequence[Any]:
    layout = _padded_layout(offsets)
    sources = ((layout >= 0).cumsum(0) - 1).clamp(min=0)  # padding repeats a row
    data = a.data.view(torch.uint8)[sources].view(a.data.dtype)
    return *deepgemm_operands(sb.Quantized(data, a.scale[sources], a.format), b), layout


def _unpadded(out: torch.Tensor, offsets: torch.Tensor, **_: Any) -> torch.Tensor:
    return out[_padded_layout(offsets) >= 0]


def _deepgemm_grouped(a: Any, b: Any, layout: torch.Tensor) -> torch.Tensor:
    out = torch.empty(len(layout), b[0].shape[1], dtype=torch.bfloat16, device=layout.device)
    importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous(a, b, out, layout)
    return out


@dataclass(frozen=True)
class Layer(Workload):
    """The experts of one layer in BF16, by default Qwen3-Next's.

    The input sets share the weights, and each has a routing of its own. So even one token finds its experts cold.
    """

    tokens: int
    experts: int = 512
    top_k: int = 10
    hidden: int = 2048
    intermediate: int = 512

    most_sets = 32

    @property
    def name(self) -> str:
        return f"T{self.tokens} E{self.experts} top-{self.top_k}"

    @property
    def multiply_adds(self) -> int:
        return 3 * self.tokens * self.top_k * self.hidden * self.intermediate

    @property
    def inputs(self) -> tuple[Input, ...]:
        pairs = self.tokens, self.top_k
        return Input((self.tokens, self.hidden)), Input(pairs, element="int64"), Input(pairs)

    @property
    def _weight_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.experts, 2 * self.intermediate, self.hidden), (self.experts, self.hidden, self.intermediate)

    @property
    def kernels(self) -> list[runtime.Kernel]:
        return runtime.moe_kernels(*self._weight_shapes, "bfloat16")

    def operands(self, generator: torch.Generator) -> list[Any]:
        draw = functools.partial(torch.randn, generator=generator, device=generator.device)
        logits, ids = draw(self.tokens, self.experts).topk(self.top_k)
        return [draw(self.tokens, self.hidden).bfloat16(), ids, logits.softmax(-1).bfloat16()]

    def options(self, device: str) -> dict[str, Any]:
        generator = torch.Generator(device).manual_seed(1)
        w_gate_up, w_down = (
            torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, shape[-1] ** -0.5, generator=generator)
            for shape in self._weight_shapes
        )
        return {"w_gate_up": w_gate_up, "w_down": w_down}

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        x, ids, weights = operands
        return library.moe(x, expert_ids=ids, expert_weights=weights, **options)

    @property
    def peers(self) -> Mapping[str, Peer]:
        """Those of Transformers' implementations that need no download. The eager one reads the routing on the host."""
        copied_bytes = 2 * self.multiply_adds
        names = [name for name in IMPLEMENTATIONS if name != "batched_mm" or copied_bytes <= BATCHED_BYTES]
        return {
            name: Peer(forward, prepare=functools.partial(self._with_module, name), captured=name != "eager")
            for name in names
        }

    def _with_module(self, implementation: str, *operands: Any, w_gate_up: Any, w_down: Any) -> Sequence[Any]:
        from transformers.models.qwen3_next.configuration_qwen3_next import Qwen3NextConfig
        from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextExperts

        config = Qwen3NextConfig(
            num_experts=self.experts, hidden_size=self.hidden, moe_intermediate_size=self.intermediate
        )
        config._experts_implementation = implementation
        with torch.device("meta"):
            module = Qwen3NextExperts(config)  # type: ignore[no-untyped-call]
        module.load_state_dict({"gate_up_proj": w_gate_up, "down_proj": w_down}, assign=True)
        return module.requires_grad_(False), *operands


IMPLEMENTATIONS = "grouped_mm", "batched_mm", "eager"

# Experts, rows, N, K
_GROUPED = (512, 81920, 1024, 2048), (512, 81920, 2048, 512), (512, 640, 1024, 2048), (32, 32768, 4096, 7168)
_BF16 = tuple(Grouped(*shape) for shape in _GROUPED)
_FP8 = tuple(replace(row, fp8=True) for row in _BF16)
_GATE_UP = tuple(replace(row, activation="swiglu") for rows in (_BF16, _FP8) for row in rows[::2])
_LAYERS = Layer(1), Layer(64), Layer(8192)

GROUPS = {
    "grouped-bf16": Group("Grouped GEMM, BF16", _BF16, Target(1.0, ("PyTorch",)), Target(1.1, ("PyTorch",))),
    "grouped-fp8-block": Group(
        "Grouped GEMM, block-scaled FP8", _FP8, Target(1.0, ("DeepGEMM",)), Target(1.25, ("DeepGEMM",))
    ),
    "grouped-swiglu": Group("Grouped GEMM with SwiGLU", _GATE_UP, Target(0.9, (PLAIN,)), Target(1.0, (PLAIN,))),
    "moe": Group(
        "A layer of Qwen3-Next's experts, BF16",
        _LAYERS,
        subsets={f"T = {row.tokens}": Subset((row,), Target(1.3, IMPLEMENTATIONS)) for row in _LAYERS},
    ),
}
