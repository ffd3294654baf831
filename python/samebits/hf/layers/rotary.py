"""Rotary position embeddings, from elementwise operations alone."""

from typing import Any

import torch

from samebits.hf.layers.base import Replacement


class Rotary(Replacement):
    """The stock one takes its angles from a matmul, which may round positions to TF32 at some sizes."""

    reads = frozenset({"inv_freq", "attention_scaling"})

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = self.spread(position_ids[..., None].float() * self.inv_freq.to(x.device, torch.float32))
        # Unlike `cos` and `sin`, this has no vector path on the CPU: every element takes the same code.
        points = torch.polar(torch.full_like(angles, self.attention_scaling), angles)
        return points.real.to(x.dtype), points.imag.to(x.dtype)

    def spread(self, angles: torch.Tensor) -> Any:
        """From an angle for each pair of channels to the family's layout."""
        return torch.cat((angles, angles), -1)


class PairRotary(Rotary):
    def spread(self, angles: torch.Tensor) -> Any:
        return angles


class MultimodalRotary(Rotary):
    reads = Rotary.reads | {"mrope_section"}

    def spread(self, angles: torch.Tensor) -> Any:
        return self.recomposition_frequencies(angles if len(angles) == 3 and angles.ndim == 4 else _thrice(angles))


def _thrice(angles: torch.Tensor) -> torch.Tensor:
    """Text has one position for time, height and width."""
    return angles.expand(3, -1, -1, -1).clone()


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Turns `x [B, S, H, D]` by `[B, S, R]`. Channel i pairs with i + R / 2, and those from R on stay.

    A product of 16-bit numbers is exact in FP32, so it makes no difference whether `addcmul` fuses it.
    """
    width, half = cos.shape[-1], cos.shape[-1] // 2
    if width < x.shape[-1]:
        cos = torch.nn.functional.pad(cos, (0, x.shape[-1] - width), value=1)
    out, sin = x * cos[:, :, None], sin[:, :, None, :half]
    out[..., :half].addcmul_(x[..., half:width], sin, value=-1)
    out[..., half:width].addcmul_(x[..., :half], sin)
    return out
