"""Where parts get their weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

import samebits as sb
from samebits.torch_ops.straight_through import straight_through

# The activations' format under each format of weights. No scale spans two tokens. Hopper multiplies the microscaling
# formats in 16 bits, so quantizing their activations would only lose accuracy.
INPUT_FORMATS = {
    "fp8_tensor": "fp8_row",
    "fp8_row": "fp8_row",
    "fp8_1x128": "fp8_1x128",
    "fp8_128x128": "fp8_1x128",
    "mxfp8": None,
    "mxfp4": None,
    "nvfp4": None,
}


class Matrix(NamedTuple):
    """The operands of a linear layer, or of one projection of all experts.

    Attributes:
        weight: `[..., N, K]`.
        bias: `[..., N]`.
        input_format: The format to which the activations are quantized first, or `None` if they stay in 16 bits.
        input_scale: A number or one FP32, under "fp8_tensor". A measured scale would make a token depend on its batch.
    """

    weight: torch.Tensor | sb.Quantized
    bias: torch.Tensor | None = None
    input_format: str | None = None
    input_scale: float | torch.Tensor | None = None

    @classmethod
    def of(cls, weight: torch.Tensor | sb.Quantized, bias: torch.Tensor | None = None) -> "Matrix":
        """With the usual format of activations for this weight."""
        return cls(weight, bias, INPUT_FORMATS[weight.format] if isinstance(weight, sb.Quantized) else None)

    def input(self, x: torch.Tensor) -> torch.Tensor | sb.Quantized:
        """The activations as they multiply this weight."""
        if self.input_format is None:
            return x
        if self.input_format == "fp8_tensor" and self.input_scale is None:
            raise ValueError("input_format is 'fp8_tensor'; it needs an input_scale, or tokens would share a scale")
        return sb.quantize(x, self.input_format, scale=self.input_scale)

    def apply(self, operator: Callable[..., Any], x: torch.Tensor, *args: Any, **options: Any) -> Any:
        """Calls a product's operator on `input(x)`. To the backward pass, quantizing `x` is the identity."""
        if self.input_format is not None and x.requires_grad:
            return straight_through(operator, x, self.input(x.detach()), *args, **options)
        return operator(self.input(x), *args, **options)

    def shares_input(self, other: "Matrix") -> bool:
        """Scales that are tensors must be the same one, since comparing them would wait for the device."""
        ours, theirs = self.input_scale, other.input_scale
        is_equal = ours is theirs or (isinstance(ours, float) and isinstance(theirs, float) and ours == theirs)
        return self.input_format == other.input_format and is_equal


class Weights(Protocol):
    """A node in a tree of weights, whose names are those of the transformers model's modules."""

    def child(self, path: str) -> "Weights":
        """`path` may have dots."""

    def tensor(self, name: str) -> torch.Tensor: ...

    def matrix(self, name: str = "weight") -> Matrix: ...

    def observer(self) -> Callable[..., Any] | None:
        """What to call in place of this node's part, where a hook or an adapter must see its input and output.

        The part is then not fused with its neighbours, which changes no bit.
        """


def bias_name(matrix: str) -> str:
    return "bias" if matrix == "weight" else f"{matrix}_bias"


@dataclass(frozen=True)
class Tensors:
    """The `Weights` of a state dict. A matrix's entry may be a `Quantized` or a whole `Matrix`."""

    entries: Mapping[str, Any]
    prefix: str = ""

    def child(self, path: str) -> "Tensors":
        return Tensors(self.entries, f"{self.prefix}{path}.")

    def tensor(self, name: str) -> Any:
        if (entry := self.entries.get(self.prefix + name)) is None:
            raise ValueError(f"the weights lack {self.prefix}{name}")
        return entry

    def matrix(self, name: str = "weight") -> Matrix:
        entry = self.tensor(name)
        return entry if isinstance(entry, Matrix) else Matrix.of(entry, self.entries.get(self.prefix + bias_name(name)))

    def observer(self) -> None:
        return None
