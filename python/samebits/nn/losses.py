"""From hidden states to log-probabilities and losses, with the logits of one chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import samebits as sb
from samebits.nn.decoder import Decoder
from samebits.nn.sums import total
from samebits.nn.weights import Weights

# The head's gradient sums each chunk by itself, so this number is part of its bits. Each chunk also costs a pass over
# that gradient in FP32, which a shorter chunk's products could not hide.
CHUNK = 2048
_ENTROPY_ROWS = 256  # at a time, since their probabilities are FP32
_LOSS_SCALE = 2.0**12  # keeps small probabilities out of FP16's subnormal range


@dataclass(frozen=True)
class Head:
    """A model's head, with the token whose log-probability it gives for each row of the hidden states.

    Attributes:
        weights: Those among which the head's lie.
        tokens: `[T]`.
        temperature: A number, or `[T]`.
    """

    decoder: Decoder
    weights: Weights
    tokens: torch.Tensor
    temperature: float | torch.Tensor = 1.0

    def scores(self, hidden: torch.Tensor, entropy: bool = False) -> tuple[torch.Tensor, ...]:
        """The FP32 log-probabilities for `hidden [T, H]`, and with `entropy` also each distribution's entropy."""
        if not torch.is_grad_enabled():
            return self._by_chunks(self._chunk_scores, hidden, entropy)
        if (weight := self._plain_weight()) is not None:
            return _Scores.apply(self, hidden, weight, entropy)  # type: ignore[no-any-return, no-untyped-call]
        return self._by_chunks(
            lambda *args: checkpoint(self._chunk_scores, *args, use_reentrant=False), hidden, entropy
        )

    def cross_entropy(self, hidden: torch.Tensor) -> Any:
        """The sum of the negative log-probabilities."""
        weight = self._plain_weight() if torch.is_grad_enabled() else None
        if weight is None or not (hidden.requires_grad or weight.requires_grad):
            return -total(self.scores(hidden)[0])[0]

        # All tokens weigh the same, so the gradients are known up to a factor while each chunk's logits are at hand.
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad = torch.full_like(logprobs, -_LOSS_SCALE)

        def derivative(logits: torch.Tensor, rows: slice) -> Any:
            sb.log_softmax(logits, out=logprobs[rows], **self._options(rows))
            return sb.log_softmax_backward(grad[rows], logits, out=logits, **self._options(rows))

        with torch.no_grad():
            found = self._gradients(hidden, weight, (hidden.requires_grad, weight.requires_grad), derivative)
        loss = -total(logprobs)[0]
        # Autograd then frees the smaller FP32 gradient before it rounds the larger one.
        for x, known in (weight, found[1]), (hidden, found[0]):
            loss = loss if known is None else _KnownGradient.apply(loss, x, known)  # type: ignore[no-untyped-call]
        return loss

    def _plain_weight(self) -> torch.Tensor | None:
        """The matrix of a head that is nothing but a 16-bit product. Autograd finds any other head's gradients."""
        own = self.weights.child(self.decoder.head.name)
        if own.observer() or not len(self.tokens):
            return None
        weight, bias, *_ = own.matrix()
        return weight if isinstance(weight, torch.Tensor) and bias is None else None

    def _chunks(self) -> Iterator[slice]:
        """Without tokens there is an empty one, so that every weight still gets a gradient."""
        return (slice(start, start + CHUNK) for start in range(0, len(self.tokens) or 1, CHUNK))

    def _options(self, rows: slice) -> dict[str, Any]:
        temperature = self.temperature[rows] if isinstance(self.temperature, torch.Tensor) else self.temperature
        return {"index": self.tokens[rows], "temperature": temperature}

    def _by_chunks(self, scores: Callable[..., Any], hidden: torch.Tensor, entropy: bool) -> tuple[torch.Tensor, ...]:
        chunks = zip(hidden.split(CHUNK), self._chunks(), strict=True)  # type: ignore[no-untyped-call]
        return tuple(map(torch.cat, zip(*(scores(x, rows, entropy) for x, rows in chunks), strict=True)))

    def _chunk_scores(self, hidden: torch.Tensor, rows: slice, entropy: bool) -> tuple[torch.Tensor, ...]:
        logits, options = self.decoder.logits(self.weights, hidden), self._options(rows)
        logprobs = sb.log_softmax(logits, out_dtype=torch.float32, **options)
        return (logprobs, _entropy(logits, options["temperature"])) if entropy else (logprobs,)

    def _gradients(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        needs: Sequence[bool],
        derivative: Callable[[torch.Tensor, slice], torch.Tensor],
    ) -> tuple[Any, Any]:
        """Those of `hidden` and `weight`, in FP32. `derivative` gives a chunk's logits' own, and may overwrite them."""
        grad_hidden, grad_weight = torch.empty_like(hidden, dtype=torch.float32) if needs[0] else None, None
        for rows in self._chunks():
            if self.decoder.adjusts_logits:
                product = sb.gemm(hidden[rows], weight, out_dtype=torch.float32).requires_grad_()
                with torch.enable_grad():
                    logits = self.decoder.adjusted(product, hidden.dtype)
                grad = torch.autograd.grad(logits, product, derivative(logits.detach(), rows))[0].to(hidden.dtype)
                del product, logits
            else:
                grad = derivative(sb.gemm(hidden[rows], weight), rows)
            if grad_hidden is not None:
                sb.gemm(grad, weight.mT, out=grad_hidden[rows])
            if needs[1]:
                options: dict[str, Any] = {"residual": grad_weight, "out": grad_weight, "out_dtype": torch.float32}
                grad_weight = sb.gemm(grad.mT, hidden[rows].mT, **options)
            del grad  # before the next chunk's logits are allocated
        return grad_hidden, grad_weight


def _entropy(logits: torch.Tensor, temperature: Any) -> torch.Tensor:
    parts = []
    for index, x in enumerate(logits.split(_ENTROPY_ROWS)):  # type: ignore[no-untyped-call]
        own = temperature[index * _ENTROPY_ROWS :][: len(x)] if torch.is_tensor(temperature) else temperature
        p, log_p = (each(x, temperature=own, out_dtype=torch.float32) for each in (sb.softmax, sb.log_softmax))
        parts.append(-total(p * log_p.nan_to_num(torch.nan, neginf=0))[:, 0])
    return torch.cat(parts)


def _check_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise ValueError("the head has no second derivative, so its backward pass can't run with create_graph=True")


class _Scores(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(ctx: Any, head: Head, hidden: torch.Tensor, weight: torch.Tensor, entropy: bool) -> Any:
        ctx.head = head
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return head.scores(hidden, entropy)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, grad_entropy: torch.Tensor | None = None) -> Any:
        _check_first_derivative()
        head, (hidden, weight) = ctx.head, ctx.saved_tensors
        grad_logprobs = hidden.new_zeros(len(hidden)) if grad is None else grad.contiguous()

        def derivative(logits: torch.Tensor, rows: slice) -> Any:
            options = head._options(rows)
            if grad_entropy is None:
                return sb.log_softmax_backward(grad_logprobs[rows], logits, out=logits, **options)
            with torch.enable_grad():
                x = logits.float().requires_grad_()
                scores = sb.log_softmax(x, **options), _entropy(x, options["temperature"])
            return logits.copy_(torch.autograd.grad(scores, x, (grad_logprobs[rows].float(), grad_entropy[rows]))[0])

        found = head._gradients(hidden, weight, ctx.needs_input_grad[1:3], derivative)
        return None, *(x if x is None else x.to(hidden.dtype) for x in found), None


class _KnownGradient(torch.autograd.Function):
    """Passes a loss on, and makes it depend on `x`. `known` is that gradient in FP32, times the loss scale."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, x: torch.Tensor, known: torch.Tensor) -> Any:
        ctx.save_for_backward(known)
        ctx.dtype = x.dtype
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        _check_first_derivative()
        (known,) = ctx.saved_tensors
        return grad, torch.mul(known, grad * (1 / _LOSS_SCALE), out=torch.empty_like(known, dtype=ctx.dtype)), None


def balancing_loss(router_logits: Sequence[torch.Tensor], top_k: int, mask: torch.Tensor | None = None) -> Any:
    """The routers' auxiliary loss, as in Switch Transformers, with all layers' tokens as one population.

    It is the number of experts times the sum, over experts, of the share of the tokens that chose one, times its mean
    probability.

    Args:
        router_logits: `[T, experts]` for each layer.
        mask: `[T]`, false for padding.
    """
    logits = torch.cat(list(router_logits))
    real = torch.ones_like(router_logits[0][:, 0], dtype=torch.bool) if mask is None else mask
    real = real.repeat(len(router_logits))[:, None]
    _, chosen = sb.top_k(logits.detach(), top_k)
    counts = chosen.new_zeros(logits.shape[1]).index_add_(0, chosen.flatten(), real.expand_as(chosen).flatten().long())
    tokens = real.sum().float()
    terms = sb.softmax(logits.where(real, 0), out_dtype=torch.float32) * (counts / tokens)
    return total(terms.where(real, 0).flatten())[0] / tokens * logits.shape[1]
