"""Joins transformers' modules, which hold the weights, to the parts of `samebits.nn`, which compute."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from samebits import nn
from samebits.hf import weights
from samebits.hf.arguments import check_unused, find_cache
from samebits.hf.replacement import Replacement
from samebits.hf.sharding import Opaque
from samebits.hf.support import refusal

PART = "_samebits_part"
LINEAR = nn.Linear("")
_RECORDER = "transformers.utils.output_capturing"  # its hooks stay for good, and act on layers and routers alone


class ModuleWeights:
    """The `nn.Weights` of a patched module."""

    __slots__ = ("module",)

    def __init__(self, module: Any) -> None:
        self.module = module

    def child(self, path: str) -> "ModuleWeights":
        module = self.module
        for name in path.split("."):
            module = module._modules[name]
        return ModuleWeights(module)

    def tensor(self, name: str) -> Any:
        return weights.working(self.module, name)

    def matrix(self, name: str = "weight") -> nn.Matrix:
        return weights.matrix(self.module, name)

    def observer(self) -> Callable[..., Any] | None:
        module = self.module
        if not isinstance(module, Bound):  # such as a LoRA layer, which hands its keywords to the linear one inside
            return module  # type: ignore[no-any-return]
        return module.call if module.always_called or has_hooks(module) or _has_global_hooks() else None


def has_hooks(module: torch.nn.Module, but: str = _RECORDER) -> bool:
    """Those that the package `but` has defined don't count."""
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    before, after = module._forward_pre_hooks, module._forward_hooks
    homes = (
        (str(getattr(hook, "__module__", "")) for hook in (*before.values(), *after.values()))
        if before or after
        else ()
    )
    return not all(home.startswith(but) for home in homes)


def _has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


class Bound(Replacement):
    """A module whose part takes the stock arguments."""

    always_called = False  # or else only if it has hooks

    def forward(self, *args: Any, **options: Any) -> Any:
        return self.compute(*args, **options)

    def compute(self, *args: Any, **options: Any) -> Any:
        return vars(self)[PART].compute(ModuleWeights(self), *args, **options)

    def call(self, *args: Any, **options: Any) -> Any:
        """Takes the part's arguments, and calls the module as transformers would."""
        return self(*args, **options)


class Linear(Bound):
    def forward(self, input: torch.Tensor, out_dtype: torch.dtype | None = None, samebits_use: Any = None) -> Any:
        """`samebits_use` takes the input and the matrix in its place, while FSDP has gathered that."""
        if samebits_use is not None:
            return samebits_use(input, weights.matrix(self, "weight"))
        return LINEAR.compute(ModuleWeights(self), input, out_dtype=out_dtype)


class Embedding(Bound):
    always_called = True

    def forward(self, input: torch.Tensor) -> Any:
        return self.compute(input, self.padding_idx)


class Router(Bound):
    always_called = True


class Layer(Bound):
    """Gradient checkpointing, FSDP and transformers' recorders all act on its call."""

    always_called = True

    def forward(self, hidden_states: torch.Tensor, *args: Any, samebits_batch: Any = None, **arguments: Any) -> Any:
        return self.compute(hidden_states, _checked(self, samebits_batch, arguments))

    def call(self, x: torch.Tensor, batch: nn.Batch) -> Any:
        return self(x, samebits_batch=Opaque(batch))


class Mlp(Bound):
    """Its layer takes the result in FP32. Whoever else calls it gets the input's type."""

    def forward(self, hidden_states: torch.Tensor, samebits_batch: Opaque | None = None) -> Any:
        out = self.compute(hidden_states, samebits_batch and samebits_batch.value)
        out = out.to(hidden_states.dtype) if samebits_batch is None else out
        return (out, None) if self.stock.__name__ == "GptOssMLP" else out  # which also returns its router's scores

    def call(self, x: torch.Tensor, batch: nn.Batch) -> Any:
        return _first(self(x, samebits_batch=Opaque(batch)))


class Mixer(Bound):
    """Attention or Gated DeltaNet, inside one of our layers."""

    def forward(self, hidden_states: torch.Tensor, *args: Any, samebits_batch: Any = None, **arguments: Any) -> Any:
        out = self.compute(hidden_states, _checked(self, samebits_batch, arguments))
        return (out, None) if isinstance(vars(self)[PART], nn.Attention) else out

    def call(self, x: torch.Tensor, batch: nn.Batch) -> Any:
        return _first(self(hidden_states=x, samebits_batch=Opaque(batch)))


class LoneMixer(Bound):
    """Gated DeltaNet inside a stock layer. The batch has the cache and the mask that the layer hands it too."""

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: Any = None, samebits_batch: Any = None, **arguments: Any
    ) -> Any:
        arguments.pop(find_cache(arguments) or "", None)
        batch = _checked(self, samebits_batch, arguments).at(self.layer_idx)
        return self.compute(hidden_states, batch).to(hidden_states.dtype)


def bound_class(part: nn.Part, whole: bool) -> type[Bound]:
    """`whole` says whether all of the model's layers are ours."""
    if not whole and isinstance(part, nn.GatedDeltaNet):
        return LoneMixer
    kinds = {
        nn.Embedding: Embedding,
        nn.Router: Router,
        nn.Layer: Layer,
        nn.Mlp: Mlp,
        nn.Moe: Mlp,
        nn.parts.Body: Mixer,
    }
    return next((bound for base, bound in kinds.items() if isinstance(part, base)), Bound)


def _checked(module: Bound, batch: Opaque | None, arguments: dict[str, Any]) -> Any:
    if batch is None:
        raise refusal(f"calling a {module.stock.__name__} by itself; call the model, and use hooks to see inside it")
    check_unused(arguments)
    return batch.value


def _first(out: Any) -> Any:
    return out[0] if isinstance(out, tuple) else out
