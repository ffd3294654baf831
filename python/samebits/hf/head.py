"""One call of a causal language model: its stock pass up to the hidden states, and from there our logits and losses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

import samebits as sb
from samebits import nn
from samebits.hf import arguments, modules, sharding
from samebits.hf.deferred import deferred
from samebits.hf.modules import ModuleWeights, has_hooks
from samebits.hf.replacement import Replacement
from samebits.hf.support import refusal
from samebits.nn import losses
from samebits.nn.sums import total

Tensors = tuple[torch.Tensor, ...]


class Request:
    """Asks a call for scores in place of logits, so that DDP, FSDP and accelerate all see that call.

    It is no dataclass, since FSDP would copy one and round its temperature.

    Attributes:
        rows: `[T]`: which hidden states, counted row by row, predict the `tokens`.
        results: The log-probabilities, and then the entropies and the routers' loss if they are wanted.
    """

    def __init__(self, rows: torch.Tensor, tokens: torch.Tensor, temperature: Any, entropy: bool, aux_loss: bool):
        self.rows, self.tokens, self.temperature = rows, tokens, temperature
        self.entropy, self.aux_loss = entropy, aux_loss
        self.results: Tensors = ()


def run_head(model: Any, decoder: nn.Decoder, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`forward` is the stock function, whose arguments these are."""
    given = arguments.by_name(forward, args, kwargs)
    if request := given.pop("samebits_request", None):
        return _answer(model, decoder, request, given)
    labels, wants_routers = given.pop("labels", None), given.get("output_router_logits")
    if wants_routers is None:
        wants_routers = vars(model.config).get("output_router_logits")
    if labels is None and not (wants_routers or decoder.adjusts_logits):
        return forward(model, **given)

    loss_of = None
    if labels is not None:
        options = {name: x for name, x in given.items() if name not in arguments.parameters(forward)}
        loss_of = _Loss(model, decoder, labels, options)
        if model.training and torch.is_grad_enabled() and given.get("use_cache") is None:
            given["use_cache"] = False
    as_dict = given.pop("return_dict", None)
    out = forward(_without_head(model), **given, return_dict=True)
    fields = dict(out)
    if loss_of:
        fields["loss"], fields["logits"] = loss_of(out.logits)
    else:
        fields["logits"] = _logits(model, decoder, out.logits)
    if isinstance(fields.get("aux_loss"), torch.Tensor):
        fields["aux_loss"] = _balancing_loss(model, out.router_logits, given.get("attention_mask"))
        if loss_of:
            fields["loss"] = fields["loss"] + model.router_aux_loss_coef * fields["aux_loss"]
    out = type(out)(**fields)
    return out if (model.config.return_dict if as_dict is None else as_dict) else out.to_tuple()


def _without_head(model: Any) -> Any:
    """A view of the model whose stock pass returns the hidden states as its logits."""
    view, config = object.__new__(type(model)), object.__new__(type(model.config))
    vars(config).update(vars(model.config), **arguments.NEUTRAL_HEAD)
    vars(view).update(vars(model), config=config, lm_head=lambda hidden: hidden)
    return view


def _balancing_loss(model: Any, router_logits: Sequence[torch.Tensor], mask: torch.Tensor | None) -> Any:
    is_checkpointed = model.training and model.base_model.gradient_checkpointing and torch.is_grad_enabled()
    if is_checkpointed and not all(x.requires_grad for x in router_logits):
        raise refusal("the routers' loss under reentrant checkpointing, which drops its gradient; use_reentrant=False")
    real = None if mask is None else mask.to(router_logits[0].device, torch.bool).flatten()
    return losses.balancing_loss(router_logits, model.config.num_experts_per_tok, real)


def _answer(model: Any, decoder: nn.Decoder, request: Request, given: dict[str, Any]) -> Tensors:
    inputs = {name: given[name] for name in ("input_ids", "attention_mask", "position_ids")}
    out = model.base_model(**inputs, use_cache=False, output_router_logits=request.aux_loss, return_dict=True)
    if request.aux_loss and not out.get("router_logits"):
        raise refusal(f"return_aux_loss for a {model.stock.__name__}, which records no router's logits")

    def scores(weights: nn.Weights, hidden: torch.Tensor) -> Tensors:
        return losses.Head(decoder, weights, request.tokens, request.temperature).scores(hidden, request.entropy)

    request.results = _with_head(model, scores, _rows(out.last_hidden_state, request.rows))
    if request.aux_loss:
        request.results += (_balancing_loss(model, out.router_logits, given["attention_mask"]),)
    return request.results


def _rows(hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """No row comes twice, so the gradient is a copy."""
    return hidden.flatten(0, -2).index_select(0, rows)


def _logits(model: Any, decoder: nn.Decoder, hidden: torch.Tensor) -> torch.Tensor:
    return _with_head(model, lambda weights, x: (decoder.logits(weights, x),), hidden)[0]


def _with_head(model: Any, use: Callable[[nn.Weights, torch.Tensor], Tensors], hidden: torch.Tensor) -> Tensors:
    """A head that FSDP gathers by itself is called once, since ranks may differ in their numbers of chunks."""
    module = model.lm_head
    if not any(map(sharding.is_unit, module.modules())):
        return use(ModuleWeights(model), hidden)
    if not isinstance(module, modules.Linear) or has_hooks(module, but=sharding.PACKAGE):
        raise refusal("an adapter or a hook on a head that is an FSDP unit; leave the head to the model's own unit")
    computed: list[torch.Tensor] = []

    def with_matrix(x: torch.Tensor, matrix: nn.Matrix) -> Tensors:
        computed.extend(use(nn.Tensors({"lm_head.weight": matrix}), x))
        return tuple(computed)

    return tuple(map(sharding.uncast, module(hidden, samebits_use=with_matrix), computed))


class _Loss:
    """That of `labels`. Finding the labelled tokens waits for the device, so it comes before the first layer."""

    def __init__(self, model: Any, decoder: nn.Decoder, labels: torch.Tensor, options: dict[str, Any]) -> None:
        self._model, self._decoder, self._labels, self._options = model, decoder, labels, options
        if model.loss_function is not ForCausalLMLoss:
            return
        ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
        if targets is None:
            targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
        self._targets = targets.to(model.device).flatten()
        self._rows = (self._targets != ignored).nonzero()[:, 0]
        self._tokens, self._width = self._targets[self._rows], model.lm_head.out_features
        if len(outside := self._tokens[(self._tokens < 0) | (self._tokens >= self._width)]):
            raise ValueError(
                f"labels holds {int(outside[0])}; a label must be from 0 to {self._width - 1}, or {ignored}"
            )

    def __call__(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The loss and the logits."""
        model = self._model
        if model.loss_function is not ForCausalLMLoss:
            logits = _logits(self._model, self._decoder, hidden)
            options = {"labels": self._labels, "vocab_size": logits.shape[-1], **self._options}
            return model.loss_function(logits=logits, **options), logits
        if (count := hidden.shape[:-1].numel()) != len(self._targets):
            raise ValueError(f"there are {len(self._targets)} labels for the logits of {count} tokens")
        divisor = self._options.get("num_items_in_batch")
        divisor = torch.as_tensor(len(self._rows) if divisor is None else divisor).to(hidden.device, non_blocking=True)

        is_sharded = sharding.is_sharded(model.modules())
        is_read = not torch.is_grad_enabled() and (is_sharded or count <= losses.CHUNK)
        if is_read or has_hooks(model.lm_head, but=sharding.PACKAGE):
            logits = _logits(self._model, self._decoder, hidden)
            return -total(self._logprobs(logits))[0] / divisor, logits
        (loss,) = _with_head(model, self._cross_entropy, _rows(hidden, self._rows))
        if is_sharded:
            return loss / divisor, None
        with torch.no_grad():
            probe = _logits(model, self._decoder, hidden.flatten(0, -2)[-1:])
        return loss / divisor, deferred(functools.partial(self._logits_again, probe), hidden, model.lm_head)

    def _cross_entropy(self, weights: nn.Weights, hidden: torch.Tensor) -> Tensors:
        return (losses.Head(self._decoder, weights, self._tokens).cross_entropy(hidden),)

    def _logprobs(self, logits: torch.Tensor) -> Any:
        logprobs = sb.log_softmax(logits.flatten(0, -2), index=self._targets, out_dtype=torch.float32)
        return logprobs.index_select(0, self._rows)

    def _logits_again(self, probe: torch.Tensor, hidden: torch.Tensor) -> Any:
        """A fused optimizer leaves no trace on a weight's version, but the last token's logits show any change."""
        if isinstance(self._model, Replacement):
            logits = _logits(self._model, self._decoder, hidden)
            if torch.equal(logits.detach().flatten(0, -2)[-1:].view(torch.uint8), probe.view(torch.uint8)):
                return logits
        raise refusal("reading the logits of a call with labels after the head has changed; read them before that")
