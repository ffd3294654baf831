"""Defines a PyTorch operator for each of ours, from its signature and its declaration."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from samebits.ops import registry
from samebits.torch_ops import autograd, schema
from samebits.torch_ops.autograd import DESTINATIONS

_LIBRARY = torch.library.Library("samebits", "DEF")  # type: ignore[no-untyped-call]


class Overload:
    """One schema and its kernels. It returns only the tensors that it allocates, and `None` in place of the others."""

    def __init__(self, operator: "Operator", *, with_destinations: bool) -> None:
        self._operator = operator
        self._returns = 0 if with_destinations and operator.only_out else len(operator.results)
        self._defaults: dict[str, Any] = {}
        self.parameters: list[tuple[str, schema.Kind, tuple[str, ...]]] = []  # each with its arguments' names

        positional: list[str] = []
        keywords: list[str] = []
        for parameter in inspect.signature(operator.function).parameters.values():
            name, kind = parameter.name, schema.kind_of(parameter)
            # A compiled graph plans its own memory, so the schemas have no workspace.
            if name == "workspace" or (name in DESTINATIONS and not with_destinations):
                continue
            # The tracer gives a keyword named `out` the rules of PyTorch's own, which forbid a strided view.
            stem = "into" if name == "out" else name
            arguments = [(stem, kind.type, parameter.default)]
            arguments += [(f"{stem}__{part}", type, default) for part, type, default in kind.parts]
            self.parameters.append((name, kind, tuple(argument[0] for argument in arguments)))
            for argument, type, default in arguments:
                is_positional = argument == name and parameter.kind is not parameter.KEYWORD_ONLY
                written = name in DESTINATIONS or argument in operator.declared.updates
                declared = schema.declaration(argument, type, default, written=written)
                (positional if is_positional else keywords).append(declared)
                self._defaults[argument] = kind.split(default)[0] if name.endswith("_dtype") else default
        self._positional = [name for name, *_ in self.parameters[: len(positional)]]

        overload = "out" if with_destinations else "default"
        name = f"{operator.name}.{overload}".removesuffix(".default")
        returns = ", ".join(["Tensor"] * self._returns)
        # A compiler must keep the caller's strides: most operators need stride 1 along the last axis.
        tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
        _LIBRARY.define(f"{name}({', '.join([*positional, '*', *keywords])}) -> ({returns})", tags=tags)  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, self._real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, self._autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"samebits::{name}", self._fake, lib=_LIBRARY)
        self.op = getattr(getattr(torch.ops.samebits, operator.name), overload)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The function's arguments. The dispatcher leaves out those that have their defaults."""
        flat = self._defaults | dict(zip(self._positional, args, strict=False)) | kwargs
        return {name: kind.join(*[flat[part] for part in parts]) for name, kind, parts in self.parameters}

    def _allocated(self, tensors: Sequence[Any], arguments: dict[str, Any]) -> Any:
        names = self._operator.results[: self._returns]
        kept = [tensor if arguments.get(name) is None else None for name, tensor in zip(names, tensors, strict=False)]
        return tuple(kept) if len(kept) > 1 else next(iter(kept), None)

    def _real(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._arguments(args, kwargs)
        with autograd.taking(registry.EXTENSION):
            return self._returned(self._operator.function(**arguments), arguments)

    def _returned(self, result: Any, arguments: dict[str, Any]) -> Any:
        if dataclasses.is_dataclass(result):
            quantized: Any = result
            return self._allocated((quantized.data, quantized.scale, quantized.global_scale), arguments)
        first, *rest = result if isinstance(result, tuple) else (result,)
        others = [
            rest.pop(0) if rest and arguments.get(f"return_{name}", True) else None
            for name in self._operator.results[1:]
        ]
        return self._allocated((first, *others), arguments)

    def _autograd(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's default would take a missing derivative for 0."""
        named = (*zip(self._positional, args, strict=False), *kwargs.items())
        tensors = {name: value for name, value in named if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise ValueError(f"{name} has a forward-mode tangent, and samebits has only backward passes")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
            arguments = dict.fromkeys(self._operator.names) | self._arguments(args, kwargs)
            return self._returned(autograd.record(self._operator.name, arguments, STAND_INS), arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._arguments(args, kwargs)
        specs = self._operator.declared.describe(**arguments)
        like = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        tensors = [spec and like.new_empty(spec.shape, dtype=schema.torch_dtype(spec.dtype)) for spec in specs]
        return self._allocated(tensors, arguments)


class Operator:
    """A function's overloads: `default`, and `out` if it can write its results to the caller's tensors."""

    def __init__(self, declared: registry.Operator) -> None:
        self.declared, self.function, self.results = declared, declared.function, declared.results
        self.name, self.names = self.function.__name__, tuple(inspect.signature(self.function).parameters)
        self.only_out = set(self.results) == {"out"}
        self.destinations = tuple(name for name in self.names if name in DESTINATIONS)
        self.default = Overload(self, with_destinations=False)
        self.out = Overload(self, with_destinations=True) if self.destinations else self.default

    def stand_in(self, *values: Any) -> Any:
        """Like the extension's function, it takes the public function's arguments in their order."""
        arguments = dict(zip(self.names, values, strict=True))
        given = {name: arguments[name] for name in self.destinations if arguments[name] is not None}
        overload = self.out if given else self.default
        flat: dict[str, Any] = {}
        for name, kind, parts in overload.parameters:
            flat.update(zip(parts, kind.split(arguments[name]), strict=False))
        made = overload.op(**flat)

        if self.only_out and given:
            return given["out"]
        made = made if len(self.results) > 1 else (made,)
        tensors = [given.get(name, tensor) for name, tensor in zip(self.results, made, strict=True)]
        return self.declared.assemble(arguments, tensors)


OPERATORS = {name: Operator(declared) for name, declared in registry.OPERATORS.items()}
# What `torch.compile` traces in place of the extension's functions: the same calls, through `torch.ops.samebits`.
STAND_INS = {name: operator.stand_in for name, operator in OPERATORS.items()}
