"""What all parts share, and the two that all others are made of.

A product stays in FP32 through its activation and its sum with the residual, and is rounded once. PyTorch only moves
data, and adds or multiplies two numbers at a time, which IEEE 754 defines exactly.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import samebits as sb
from samebits.nn.batch import Batch
from samebits.nn.gradients import run
from samebits.nn.weights import Matrix, Weights
from samebits.ops.options import is_gated

Activation = str | sb.Activation | None


@dataclass(frozen=True)
class Part:
    """It is called with its parent's weights, among which `name` is the path to its own."""

    name: str

    def __call__(self, parent: Weights, *args: Any, **options: Any) -> Any:
        weights = parent.child(self.name)
        if observer := weights.observer():
            return observer(*args, **options)
        return self.compute(weights, *args, **options)

    def compute(self, weights: Weights, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def parts(self) -> Iterator["Part"]:
        """Those directly inside it."""
        return parts_in(self)


def parts_in(holder: Any) -> Iterator[Part]:
    values = holder if isinstance(holder, tuple) else vars(holder).values()
    for value in values:
        if isinstance(value, Part):
            yield value
        elif isinstance(value, tuple) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
            yield from parts_in(value)


class Body(Part):
    """Attention, an MLP or the like. Its result is FP32, unless it is added to a residual, whose type it then takes."""

    def __call__(self, parent: Weights, x: torch.Tensor, batch: Batch, residual: torch.Tensor | None = None) -> Any:
        weights = parent.child(self.name)
        if observer := weights.observer():
            return add(observer(x, batch), residual)
        return self.compute(weights, x, batch, residual)


def add(x: torch.Tensor, residual: torch.Tensor | None) -> Any:
    """The sum in FP32, rounded to the residual's type."""
    if residual is None:
        return x
    if x.requires_grad or residual.requires_grad:
        return (x + residual).to(residual.dtype)
    return torch.add(x, residual, out=torch.empty_like(residual))


@dataclass(frozen=True)
class Linear(Part):
    def __call__(
        self,
        parent: Weights,
        x: torch.Tensor,
        activation: Activation = None,
        residual: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        weights = parent.child(self.name)
        if not (observer := weights.observer()):
            return self.compute(weights, x, activation, residual, out_dtype)
        if activation:
            out_dtype = out_dtype or x.dtype
            return run(sb.activation, observer(x, out_dtype=torch.float32), activation, out_dtype=out_dtype)
        return add(observer(x, out_dtype=out_dtype if residual is None else torch.float32), residual)

    def compute(
        self,
        weights: Weights,
        x: torch.Tensor,
        activation: Activation = None,
        residual: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        """It takes an activation or a residual, and not both."""
        matrix = weights.matrix()
        if is_gated(activation) and _splits_a_block(matrix.weight):
            both = self.compute(weights, x, out_dtype=torch.float32)
            return run(sb.activation, both, activation, out_dtype=out_dtype or x.dtype)
        if residual is not None:
            residual, out_dtype = rows_of(residual), residual.dtype
        options = {"activation": activation, "residual": residual, "out_dtype": out_dtype or x.dtype}
        return _shaped_as(x, run(matrix.apply, sb.gemm, rows_of(x), matrix.weight, bias=matrix.bias, **options))

    def finish(self, parent: Weights, x: torch.Tensor, residual: torch.Tensor | None) -> Any:
        """As the last step of a `Body`."""
        return self(parent, x, residual=residual, out_dtype=torch.float32)


def _splits_a_block(weight: Any) -> bool:
    """Whether gates and up values share a block of scales, which `gemm`'s epilogue can't take."""
    return getattr(weight, "format", None) == "fp8_128x128" and weight.shape[0] % 256 != 0


def project(parent: Weights, linears: Sequence[Linear], x: torch.Tensor) -> Sequence[Any]:
    """The results of several linear layers on one input, from one launch where they can share it."""
    if not (matrices := _mergeable(parent, linears)):
        return [linear(parent, x) for linear in linears]
    return _merged(x, matrices, None).split_with_sizes([matrix.weight.shape[0] for matrix in matrices], -1)


def project_gated(parent: Weights, linears: Sequence[Linear], x: torch.Tensor, activation: Activation) -> Any:
    """A gated activation of two linear layers' results: the gates, and the up values."""
    matrices = _mergeable(parent, linears)
    if matrices and _kind_of(matrices[0]) == _kind_of(matrices[1]):
        return _merged(x, matrices, activation)
    both = torch.cat([linear(parent, x, out_dtype=torch.float32) for linear in linears], -1)
    return run(sb.activation, both, activation, out_dtype=x.dtype)


def _mergeable(parent: Weights, linears: Sequence[Linear]) -> list[Matrix]:
    children = [parent.child(linear.name) for linear in linears]
    if len(children) not in (2, 3) or any(child.observer() for child in children):
        return []
    matrices = [child.matrix() for child in children]
    return matrices if all(map(matrices[0].shares_input, matrices[1:])) else []


def _kind_of(matrix: Matrix) -> tuple[object, ...]:
    weight: Any = matrix.weight
    return getattr(weight, "format", None), weight.data.dtype, matrix.bias is None


def _merged(x: torch.Tensor, matrices: Sequence[Matrix], activation: Activation) -> torch.Tensor:
    biases = dict(zip(("first_bias", "second_bias", "third_bias"), (each.bias for each in matrices), strict=False))
    operands = (matrix.weight for matrix in matrices)
    out = run(
        matrices[0].apply, sb.merged_gemm, rows_of(x), *operands, activation=activation, out_dtype=x.dtype, **biases
    )
    return _shaped_as(x, out)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def _shaped_as(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return rows.view(*x.shape[:-1], rows.shape[-1])


@dataclass(frozen=True)
class Norm(Part):
    """RMS normalization. `offset` is added to the weights, and is 1 where they are centred on 0."""

    eps: float = 1e-6
    offset: float = 0.0

    def compute(self, weights: Weights, x: torch.Tensor, gate: torch.Tensor | None = None, **options: Any) -> Any:
        weight = weights.tensor("weight")
        return run(sb.rms_norm, x, weight, eps=self.eps, weight_offset=self.offset, gate=gate, **options)

    def of_sum(self, parent: Weights, x: torch.Tensor, residual: torch.Tensor) -> Any:
        """The norm of `x + residual`, and that sum, from one launch."""
        weights = parent.child(self.name)
        if observer := weights.observer():
            total = add(x, residual)
            return observer(total), total
        return self.compute(weights, x, residual=residual, out_dtype=residual.dtype)
