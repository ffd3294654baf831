"""PEFT's LoRA layer. Its own pass only scales and adds elementwise, so it stays unless the adapters run merged."""

from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.modules import LINEAR, has_hooks
from samebits.hf.replacement import Replacement
from samebits.hf.sharding import is_shard
from samebits.hf.support import refusal
from samebits.hf.weights import working
from samebits.nn import Tensors
from samebits.nn.gradients import run

LAYER = "peft.tuners.lora.layer.Linear"


class Factor(Replacement):
    """`lora_A` or `lora_B`."""

    def forward(self, input: torch.Tensor) -> Any:
        return multiply(input, self.weight, self.bias)


def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    """PEFT keeps its factors in FP32 by default. As under autocast, they then multiply in BF16."""
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    return run(sb.gemm, rows, weight.to(dtype), bias=bias, out_dtype=weight.dtype).view(*x.shape[:-1], len(weight))


class Merged(Replacement):
    """Multiplies by the weight that merging its adapters would leave, which is the one that an engine gets."""

    def get_delta_weight(self, adapter: str) -> Any:
        """PEFT's `merge` and TRL add this to the weight. Under FSDP they need it sharded as that is."""
        a, b = self.lora_A[adapter].weight, self.lora_B[adapter].weight
        if not is_shard(a):
            return merge(a, b, self.scaling[adapter], None, torch.float32)
        delta = merge(a.full_tensor(), b.full_tensor(), self.scaling[adapter], None, torch.float32).detach()
        return torch.distributed.tensor.distribute_tensor(delta, b.device_mesh, b.placements, src_data_rank=None)

    def forward(self, x: torch.Tensor, out_dtype: torch.dtype | None = None, **options: Any) -> Any:
        if options.get("adapter_names") is not None:
            raise refusal("adapter_names with adapters='merged', where all requests share one weight")
        adapters = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or not adapters:
            return self.stock.forward(self, x, out_dtype=out_dtype)
        if any(map(has_hooks, (self.base_layer, *self.lora_A.values(), *self.lora_B.values()))):
            raise refusal("a hook inside a LoRA layer with adapters='merged', which calls no module")
        weight = self.base_layer.weight
        for name in adapters:
            self.lora_dropout[name](x)  # which refuses to draw
            dtype = x.dtype if name == adapters[-1] else torch.float32
            weight = merge(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name], weight, dtype)
        weights = Tensors({"weight": weight, "bias": working(self.base_layer, "bias")})
        return LINEAR.compute(weights, x, out_dtype=out_dtype)


def merge(a: torch.Tensor, b: torch.Tensor, scaling: float, weight: torch.Tensor | None, dtype: torch.dtype) -> Any:
    """`weight + scaling * b @ a`. The second term is rounded to FP32, and the sum once more."""
    a, b = (x.bfloat16() if x.dtype == torch.float32 else x for x in (a, b))
    return run(sb.gemm, b, a.mT, alpha=scaling, residual=weight, out_dtype=dtype)


class Dropout(Replacement):
    """Its draws would follow the batch."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and self.p:
            raise refusal("dropout; set lora_dropout to 0, or call model.eval()")
        return input


# What the layer's dictionaries may hold, with an entry for each adapter. None keeps the stock pass.
PARTS: dict[type[nn.Module], type[Replacement] | None] = {
    nn.Linear: Factor,
    nn.Dropout: Dropout,
    **dict.fromkeys((nn.ModuleDict, nn.ParameterDict, nn.Identity)),
}
