"""Lists a model's kernels, by asking what its parts would launch on tensors that have only a shape.

That also finds the sizes which an operator refuses, and the parameters which no part reads.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

import samebits as sb
from samebits import nn
from samebits.hf import lora, modules, weights
from samebits.hf.plan import Plan
from samebits.hf.replacement import full_name, stock_class
from samebits.hf.support import attention_layers, head_dim, refusal
from samebits.runtime import Kernel


@dataclass
class _Trial:
    plan: Plan
    arch: str
    names: dict[Module, str]
    read: set[int] = field(default_factory=set)  # the ids of parameters
    last: Module | None = None  # whose weights were read last, and so is to blame for an error
    kernels: set[Kernel] = field(default_factory=set)

    def run(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            self.kernels.update(sb.runtime.plan(function, *args, arch=self.arch).kernels)
        except (TypeError, ValueError) as error:
            assert self.last is not None
            format = self.format_of(self.last)
            raise refusal(f"{self.label(self.last)}{f' in {format}' if format else ''}: {error}") from error

    def label(self, module: Module) -> str:
        return f"{self.names[module]} ({stock_class(module).__name__})"

    def format_of(self, module: Module) -> str | None:
        return self.plan.to_quantize.get(module) or weights.format_of(module)


@dataclass
class _Shapes:
    """The `nn.Weights` of a module as it will be once it is patched, on the meta device."""

    trial: _Trial
    module: Any

    def child(self, path: str) -> "_Shapes":
        return _Shapes(self.trial, self.module.get_submodule(path))

    def tensor(self, name: str) -> Any:
        self.trial.last, tensor = self.module, getattr(self.module, name)
        self.trial.read.add(id(tensor))
        return self._working(_meta(tensor)) if name in self.module._parameters else _meta(tensor)

    def _working(self, x: Any) -> Any:
        is_master = self.module in self.trial.plan.masters and getattr(x, "dtype", None) == torch.float32
        return x.bfloat16() if is_master else x

    def matrix(self, name: str = "weight") -> nn.Matrix:
        self.trial.last = self.module
        self.trial.read.update(map(id, self.module.parameters(recurse=False)))
        matrix = nn.Matrix(*map(_meta, weights.matrix(self.module, name)))
        matrix = matrix._replace(weight=self._working(matrix.weight), bias=self._working(matrix.bias))
        if format := self.trial.plan.to_quantize.get(self.module):
            return nn.Matrix.of(
                sb.quantize(_meta(weights.operand(self.module, name)).contiguous(), format), matrix.bias
            )
        return matrix

    def observer(self) -> Callable[..., Any] | None:
        return functools.partial(nn.Linear("base_layer"), self) if full_name(self.module) == lora.LAYER else None


def _meta(value: Any) -> Any:
    if isinstance(value, sb.Quantized):
        arrays = {name: _meta(getattr(value, name)) for name in ("data", "scale", "global_scale")}
        return dataclasses.replace(value, **arrays)
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


@torch.no_grad()
def list_kernels(model: Any, plan: Plan, chunked: bool, arch: str) -> set[Kernel]:
    """Raises if an operator would refuse the model."""
    trial, inside = _Trial(plan, arch, {module: name for name, module in model.named_modules()}), set[Module]()
    for stack, match in plan.matches.items():
        if stack in plan.whole:
            _try_stack(trial, stack, match.decoder, chunked)
            inside.update(stack.modules())
        else:
            _try_lone_parts(trial, stack, match.parts, chunked)

    module: Any
    for module, replacement in plan.replacements.items():
        shapes = _Shapes(trial, module)
        if replacement is lora.Factor:
            x, bias = _tokens(module.weight.dtype, 2, module.in_features), _meta(module.bias)
            trial.run(lora.multiply, x, shapes.tensor("weight"), bias)
        elif replacement is modules.Linear and module not in inside:
            trial.run(modules.LINEAR.compute, shapes, _tokens(weights.working_dtype(model), 2, module.in_features))
    for dim in {head_dim(layer) for _, layer in attention_layers(model) if layer not in inside}:
        x = _tokens(weights.working_dtype(model), 1, 2, 1, dim)
        trial.run(sb.attention, x, x, x)
    if model.get_output_embeddings() is not None and not plan.left:
        trial.run(_try_head, _Shapes(trial, model), plan.matches[model.base_model].decoder)
    return trial.kernels


def _tokens(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _inputs(stack: Any, chunked: bool) -> Iterator[tuple[torch.Tensor, nn.Batch]]:
    """Rows without a cache, packed prompts, and a decode step. One token counts as aligned whatever its strides are."""
    for shape in (2, 3), (1, 3), (1, 1):
        positions, one = _tokens(torch.int64, *shape), _tokens(torch.int64, 1)
        batch = nn.Batch(positions, _tokens(torch.int64, 2) if shape == (1, 3) else None)
        if shape != (2, 3):
            batch = dataclasses.replace(batch, cache=nn.Cache(1, 8), slots=positions, lengths=one)
        batch.chunked = chunked and shape != (1, 1)
        yield _tokens(weights.working_dtype(stack), *shape, stack.config.hidden_size), batch


def _try_stack(trial: _Trial, stack: Any, decoder: nn.Decoder, chunked: bool) -> None:
    """Of layers that are alike, the first stands for all."""
    shapes, kinds = _Shapes(trial, stack), dict[object, nn.Layer]()
    for layer in decoder.layers:
        module = stack.get_submodule(layer.name)
        tensors = tuple((name, x.shape, x.stride(), x.dtype) for name, x in module.named_parameters())
        inputs = [each for inner in module.modules() for each in weights.inputs(inner).values()]
        sharing = tuple((each[0], inputs.index(each)) for each in inputs)
        kinds.setdefault((layer.branches, tensors, sharing, tuple(map(trial.format_of, module.modules()))), layer)
    distinct = dataclasses.replace(decoder, layers=tuple(kinds.values()))
    for x, batch in _inputs(stack, chunked):
        trial.run(distinct.hidden_states, shapes, x, batch)

    for part in (*distinct.layers, decoder.norm):
        for module in stack.get_submodule(part.name).modules():
            unread = [name for name, x in module.named_parameters(recurse=False) if id(x) not in trial.read]
            if unread and trial.plan.replacements.get(module) is not lora.Factor:
                raise refusal(
                    f"{trial.label(module)}, whose parameter {unread[0]!r} its family's description leaves out"
                )


def _try_lone_parts(trial: _Trial, stack: Any, parts: dict[Module, nn.Part], chunked: bool) -> None:
    for module, part in parts.items():
        if isinstance(part, nn.Moe):
            part = nn.Moe(part.name, part.router, part.experts)
        for x, batch in _inputs(stack, chunked) if isinstance(part, nn.Moe | nn.GatedDeltaNet) else ():
            trial.run(part.compute, _Shapes(trial, module), x, batch)


def _try_head(shapes: _Shapes, decoder: nn.Decoder) -> None:
    for rows in 1, 2:
        logits = decoder.logits(
            shapes, _tokens(weights.working_dtype(shapes.module), rows, shapes.module.config.hidden_size)
        )
        sb.sample(logits, seeds=0, positions=0, return_logprobs=True)
        sb.log_softmax(logits, index=_tokens(torch.int64, rows), out_dtype=torch.float32)
