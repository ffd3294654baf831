"""Whole models in vLLM, with the plugin beside stock vLLM. bench/engine.py runs them."""

from dataclasses import dataclass

from samebits import runtime
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Subset, Target, Workload
from samebits.bench.workloads.models import LLAMA, QWEN3_NEXT, Shape

GROUP, STOCK = "vllm", "stock vLLM"


@dataclass(frozen=True)
class Serve(Workload):
    """All requests arrive at once, and each is sampled to its full length with its log-probabilities."""

    shape: Shape
    requests: int
    prompt_tokens: int
    new_tokens: int

    @property
    def name(self) -> str:
        return f"{self.shape.name}, {self.requests} x ({self.prompt_tokens} + {self.new_tokens})"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((self.requests, self.prompt_tokens), element="int64"),)

    @property
    def kernels(self) -> list[runtime.Kernel]:
        """The plugin compiles its own as it starts."""
        return []


_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN3_MOE_FP8 = Shape(
    "Qwen3-30B-A3B in block FP8",
    "qwen3_moe",
    {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True, "quantization_config": _BLOCK_FP8},
)

_LOADS = (1, 128, 256), (32, 1024, 256), (256, 512, 512)
_BY_MODEL = {
    shape: tuple(Serve(shape, *load) for load in _LOADS[:loads])
    for shape, loads in ((LLAMA, 3), (QWEN3_MOE_FP8, 2), (QWEN3_NEXT, 2))
}
ROWS = tuple(row for rows in _BY_MODEL.values() for row in rows)
GROUPS = {
    GROUP: Group(
        "vLLM: requests x (prompt + new tokens)",
        ROWS,
        subsets={
            shape.name: Subset(rows, Target(1.0, (STOCK,)), Target(1.2 if shape is LLAMA else 1.25, (STOCK,)))
            for shape, rows in _BY_MODEL.items()
        },
    )
}
