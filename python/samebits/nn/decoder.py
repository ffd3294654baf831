"""A decoder layer, and the stack of them with its embedding and its head."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import samebits as sb
from samebits.nn.batch import Batch
from samebits.nn.gradients import run
from samebits.nn.parts import Body, Linear, Norm, Part, add, parts_in
from samebits.nn.weights import Weights

_HEAD = Linear("lm_head")


@dataclass(frozen=True)
class Branch:
    """Adds `scale * after(body(before(x)))` to the residual stream x."""

    before: Norm | None
    body: Body
    after: Norm | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Layer(Part):
    branches: tuple[Branch, ...]

    @classmethod
    def of(
        cls,
        config: Any,
        mixer: Body,
        mlp: Body,
        *,
        before: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm"),
        after: tuple[str, ...] = (),
        norm_offset: float = 0.0,
        scale: float = 1.0,
    ) -> "Layer":
        """`before` and `after` name the norms on either side of the two bodies."""

        def norms(names: tuple[str, ...]) -> list[Norm | None]:
            return [Norm(name, config.rms_norm_eps, norm_offset) for name in names] or [None, None]

        return cls("", tuple(map(Branch, norms(before), (mixer, mlp), norms(after), (scale, scale))))

    def compute(self, weights: Weights, x: torch.Tensor, batch: Batch) -> Any:
        """A sum joins the last product before it, or failing that the next norm."""
        pending = None
        for branch in self.branches:
            if pending is not None and branch.before:
                hidden, x = branch.before.of_sum(weights, pending, x)
            else:
                x = x if pending is None else add(pending, x)
                hidden = branch.before(weights, x) if branch.before else x

            if not branch.after and branch.scale == 1:
                x, pending = branch.body(weights, hidden, batch, x), None
                continue
            pending = branch.body(weights, hidden, batch)
            if branch.after:
                pending = branch.after(weights, pending)
            if branch.scale != 1:
                pending = pending * branch.scale
        return x if pending is None else add(pending, x)


@dataclass(frozen=True)
class Embedding(Part):
    """`scale` is first rounded to the weights' type, as Gemma's is."""

    scale: float = 1.0

    def compute(self, weights: Weights, ids: torch.Tensor, padding_idx: int | None = None) -> Any:
        """The row `padding_idx` gets no gradient. PyTorch's own gradient sums a token's rows in no fixed order."""
        weight = weights.tensor("weight")
        if weight.requires_grad and torch.is_grad_enabled():
            x = run(sb.embedding, ids, weight, padding_idx=padding_idx)
        else:
            x = torch.nn.functional.embedding(ids, weight)
        return x if self.scale == 1 else x * _rounded(self.scale, x.dtype)


@functools.cache
def _rounded(value: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype))


@dataclass(frozen=True)
class Decoder:
    """The description of a whole model. The head's weights lie beside the others' parent, and not among them.

    Attributes:
        input_scale: Multiplies the first layer's input.
        logit_scale: Multiplies the logits.
        logit_softcap: Then turns each logit x into `logit_softcap * tanh(x / logit_softcap)`.
    """

    layers: tuple[Layer, ...]
    norm: Norm
    _: KW_ONLY
    embedding: Embedding = Embedding("embed_tokens")
    head: Linear = _HEAD
    input_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    @classmethod
    def of(cls, config: Any, layers: Iterable[Layer], *, norm_offset: float = 0.0, **fields: Any) -> "Decoder":
        named = tuple(dataclasses.replace(layer, name=f"layers.{index}") for index, layer in enumerate(layers))
        return cls(named, Norm("norm", config.rms_norm_eps, norm_offset), **fields)

    def parts(self) -> Iterator[Part]:
        """All but the head."""
        return parts_in((self.embedding, self.layers, self.norm))

    def hidden_states(self, weights: Weights, embeddings: torch.Tensor, batch: Batch) -> Any:
        x = embeddings if self.input_scale == 1 else embeddings * self.input_scale
        for index, layer in enumerate(self.layers):
            x = layer(weights, x, batch.at(index))
        return self.norm(weights, x)

    @property
    def adjusts_logits(self) -> bool:
        return self.logit_scale != 1 or bool(self.logit_softcap)

    def logits(self, weights: Weights, hidden: torch.Tensor) -> Any:
        if self.logit_scale == 1:
            return self.head(weights, hidden, self._softcap())
        return self.adjusted(self.head(weights, hidden, out_dtype=torch.float32), hidden.dtype)

    def adjusted(self, product: torch.Tensor, dtype: torch.dtype) -> Any:
        """The logits, from the head's FP32 result."""
        scaled = product if self.logit_scale == 1 else product * self.logit_scale
        softcap = self._softcap()
        return run(sb.activation, scaled, softcap, out_dtype=dtype) if softcap else scaled.to(dtype)

    def _softcap(self) -> sb.Activation | None:
        return sb.Activation("softcap", limit=self.logit_softcap) if self.logit_softcap else None
