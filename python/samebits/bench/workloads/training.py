"""A training step of whole models with random weights: the loss from labels, and its backward pass."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samebits.bench.lazy import torch
from samebits.bench.workloads.base import Group, Peer, Target
from samebits.bench.workloads.models import LLAMA, QWEN3_NEXT, STOCK, Prefill, Shape, forward

FLA, LIGER = "FLA", "Liger"


@dataclass(frozen=True)
class Step(Prefill):
    """Its result is the gradient of the first layer's first norm, which the whole backward pass feeds.

    Every weight's gradient is computed, and counts as scratch. The stock model runs Gated DeltaNet in PyTorch, and the
    other peers run it on FLA.
    """

    @property
    def name(self) -> str:
        return f"{self.shape.name}, {self.batch} x {self.tokens} tokens"

    def options(self, device: str) -> dict[str, Any]:
        ours, stock = (model.train().requires_grad_() for model in self.shape.twins(self.gdn, device))
        return {"call": functools.partial(_step, ours), "stock": stock}

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return _step_without_fla(options["stock"], *operands).double()

    @property
    def peers(self) -> Mapping[str, Peer]:
        preparations: dict[str, Any] = {STOCK: _prepare_without_fla, LIGER: self._prepare_liger}
        if self.shape.family == QWEN3_NEXT.family:
            preparations[FLA] = self._prepare_stock
        return {name: Peer(forward, prepare=prepare, captured=False) for name, prepare in preparations.items()}

    def _stock_call(self, stock: Any) -> Callable[[torch.Tensor], Any]:
        return functools.partial(_step, stock)

    def _prepare_liger(self, ids: torch.Tensor, *, call: Any, stock: Any) -> Sequence[Any]:
        """Liger also replaces names in transformers' module, which hold only while its own model runs."""
        self._prepare_stock(ids, call=call, stock=stock)
        apply = getattr(
            importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{self.shape.family}"
        )
        model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        names = vars(sys.modules[type(stock).__module__])
        before = dict(names)
        apply(model=model)
        replaced = {name: value for name, value in names.items() if value is not before.get(name)}
        names.update(before)

        def step(ids: torch.Tensor) -> Any:
            names.update(replaced)
            try:
                return _step(model, ids)
            finally:
                names.update(before)

        return step, ids


def _step(model: Any, ids: torch.Tensor) -> Any:
    with torch.enable_grad():
        model(ids, labels=ids, use_cache=False).loss.backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    model.zero_grad()
    return gradient


def _step_without_fla(model: Any, ids: torch.Tensor) -> Any:
    from samebits.hf.conformance import reference_functions

    with reference_functions(type(model)):
        return _step(model, ids)


def _prepare_without_fla(ids: torch.Tensor, *, call: Any, stock: Any) -> Sequence[Any]:
    return functools.partial(_step_without_fla, stock), ids


def _layers(shape: Shape, name: str, count: int) -> Shape:
    return replace(shape, name=f"{count} layers of {name}", settings={**shape.settings, "num_hidden_layers": count})


QWEN3_MOE = Shape(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    {"vocab_size": 151936, "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
)

_DENSE = Step(_layers(LLAMA, LLAMA.name, 8), 4096, batch=2)
_SPARSE = tuple(
    Step(_layers(shape, name, 4), 4096, batch=2)
    for shape, name in ((QWEN3_MOE, QWEN3_MOE.name), (QWEN3_NEXT, "Qwen3-Next"))
)
GROUPS = {
    "training-dense": Group(
        "A training step of a dense model, BF16",
        (_DENSE,),
        Target(1.0, (LIGER,)),
        Target(1.2, (LIGER,)),
        peak_memory=Target(1.0, (LIGER,)),
    ),
    "training-moe": Group(
        "A training step of models with experts, BF16",
        _SPARSE,
        Target(1.0, (STOCK, FLA, LIGER)),
        Target(1.4, (STOCK, FLA, LIGER)),
        peak_memory=Target(1.0, (LIGER,)),
    ),
}
