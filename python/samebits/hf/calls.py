"""One call of a stack of layers. What can be refused is refused before the first layer, so the cache stays as it is."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from samebits import nn
from samebits.hf import arguments, caches, packing
from samebits.hf.mask import real_columns
from samebits.hf.modules import ModuleWeights, has_hooks
from samebits.hf.rows import Rows
from samebits.hf.sharding import Opaque
from samebits.hf.support import CUSTOM_MASK, STATIC_CACHE, refusal
from samebits.hf.weights import MASTER

_INPUTS = "input_ids", "inputs_embeds", "attention_mask", "position_ids"
_RECORDED = "output_hidden_states", "output_router_logits", "return_dict", "tie_last_hidden_states"


@dataclass(frozen=True)
class Stack:
    """A model that has no other model inside it, such as `LlamaModel`."""

    decoder: nn.Decoder | None  # if its family has a description
    whole: bool  # whether that description runs it. Otherwise its stock pass does.
    causal: bool
    chunked: bool
    droppers: tuple[tuple[Module, str], ...]  # modules that refuse to run in training mode, and their rates' names
    absorbed: tuple[tuple[str, Module], ...]  # modules whose work a part does without calling them

    @property
    def recurrent(self) -> list[int]:
        layers = self.decoder.layers if self.decoder else ()
        return [i for i, layer in enumerate(layers) if isinstance(layer.branches[0].body, nn.GatedDeltaNet)]


def run_stack(
    model: Any, stack: Stack, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`forward` is the stock function, whose arguments these are."""
    given = _checked_arguments(stack, forward, args, kwargs)
    if "samebits_batch" in given:  # as from `decoding.Decoder`, which brings its own cache
        return _run_whole(model, stack, given, None)

    cache = given.pop(name) if (name := arguments.find_cache(given)) else None
    if cache is not None and cache.is_compileable:
        raise refusal(STATIC_CACHE)
    if cache is not None and stack.decoder:
        caches.check_layers(cache, stack.recurrent)
    tokens = _tokens(given, stack.whole)
    if stack.decoder and tokens is not None:
        batch = _batch(model, stack, given, tokens, cache)
        given["samebits_batch"] = Opaque(batch)
        cache, name = batch.cache, name or arguments.cache_parameter(forward)
    elif tokens is not None:
        _check_other(stack, given, tokens, cache)

    with caches.advancing(cache, len(stack.decoder.layers) if stack.decoder else 0):
        if stack.whole:
            return _run_whole(model, stack, given, cache)
        return forward(model, **given | ({name: cache} if name else {}))


def _checked_arguments(
    stack: Stack, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    names, given = arguments.parameters(forward), arguments.by_name(forward, args, kwargs)
    # transformers still takes its first name for the cache, where the signature has a later one.
    used = {arguments.find_cache(given), *((*_INPUTS, *packing.SIGNS) if stack.whole else names)}
    arguments.check_unused({name: value for name, value in given.items() if name not in used})
    arguments.check_unused({"output_attentions": given.get("output_attentions")})
    if any(module.training and getattr(module, rate) for module, rate in stack.droppers):
        raise refusal("dropout or a router's jitter; set its rate to 0, or call model.eval()")
    for name, module in stack.absorbed:
        if has_hooks(module):
            raise refusal(f"a hook on {name}, whose work a fused kernel does; hook the module around it")
    return given


def _tokens(given: dict[str, Any], whole: bool) -> torch.Tensor | None:
    """The ids or their embeddings. A stock pass may read something else, and checks its own input."""
    ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    tokens, rank = (embeddings, 3) if ids is None else (ids, 2)
    if (ids is None) != (embeddings is None) and tokens is not None and tokens.ndim == rank:
        return tokens  # type: ignore[no-any-return]
    if whole:
        raise ValueError("give either input_ids of [batch, tokens], or inputs_embeds of [batch, tokens, hidden]")
    return None


def _real(mask: Any, tokens: torch.Tensor, past: int) -> torch.Tensor | None:
    """`[B, past + S]`, false for padding."""
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise refusal(CUSTOM_MASK)
    shape = [len(tokens), past + tokens.shape[1]]
    if mask.shape[1] < shape[1] or len(mask) not in (1, len(tokens)):
        raise refusal(f"an attention_mask of shape {list(mask.shape)}: it must be {shape}, cache included")
    if tokens.shape[1] > 1:
        packing.check_mask_values(mask)
    return mask[:, : shape[1]].to(tokens.device, torch.bool).expand(shape)


def _check_other(stack: Stack, given: dict[str, Any], tokens: torch.Tensor, cache: Any) -> None:
    """Of a family that has no description."""
    mask, positions, past = given.get("attention_mask"), given.get("position_ids"), caches.length(cache)
    real = _real(mask, tokens, past) if isinstance(mask, torch.Tensor) else None
    if positions is not None and stack.causal and positions.ndim in (2, 3):
        if real is not None:
            real_columns(real, real.shape[1])  # a hole upsets positions too, and is then the cause to name
        packing.refuse_if(packing.restarts(positions.to(tokens.device), real, past).any(), arguments.PACKED)


def _batch(model: Any, stack: Stack, given: dict[str, Any], tokens: torch.Tensor, cache: Any) -> nn.Batch:
    past, shape = caches.length(cache), tokens.shape[:2]
    real = _real(given.get("attention_mask"), tokens, past)
    columns = None if real is None else real_columns(real, real.shape[1])
    makes_cache = cache is None and _wants_cache(model, given)
    is_causal = given.get("is_causal", getattr(model.config, "is_causal", None))
    # A prompt of one token is chunked too, as it would be beside a longer one.
    options: dict[str, Any] = {
        "causal": is_causal is not False,
        "chunked": stack.chunked and (shape[1] > 1 or not past),
    }

    starts = None
    if (positions := given.get("position_ids")) is not None:
        # With checkpointing, the backward pass reads them again, and would not notice a change.
        positions = _checked_positions(positions.to(tokens.device, copy=torch.is_grad_enabled()), shape)
        if real is None and cache is None and not makes_cache:
            what = "position_ids that skip, which transformers takes for packed sequences; let them restart at 0"
            packing.refuse_if((positions.diff() > 1).any(), what)
        starts = packing.restarts(positions, real, past)
    elif real is None:
        positions = torch.arange(past, past + shape[1], device=tokens.device).expand(shape)
    else:  # counted from a request's first real token, where the stock model counts all columns
        positions = given["position_ids"] = (real.cumsum(1)[:, past:] - 1).clamp(min=0)

    is_packed = starts is not None and packing.holds(starts.any(), "packed sequences in a CUDA graph")
    if is_packed and (cache is not None or not stack.whole):
        raise refusal("packed sequences (position_ids that restart) with a cache" if stack.whole else arguments.PACKED)
    signs = {name: given[name] for name in packing.SIGNS if given.get(name) is not None}
    if is_packed or signs:
        offsets = packing.offsets_of(tokens.new_zeros(shape, dtype=torch.bool) if starts is None else starts, real)
        packing.check_signs(signs, offsets)
        if starts is not None and is_packed:
            packing.check_restarts(positions, starts, real)
            return nn.Batch(positions, offsets, **options)
    cache = DynamicCache(config=model.config) if makes_cache else cache
    return Rows(positions, cache=cache, past=past, real=columns, **options)


def _checked_positions(positions: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    positions = packing.text_positions(positions)
    if positions.ndim != 2 or positions.shape[1] != shape[1] or len(positions) not in (1, shape[0]):
        raise ValueError(f"position_ids has shape {list(positions.shape)}; it must be {list(shape)}")
    return positions.expand(shape)


def _wants_cache(model: Any, given: dict[str, Any]) -> bool:
    """A backward pass with gradient checkpointing would write to it again."""
    wanted = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return bool(wanted) and not (model.gradient_checkpointing and model.training and torch.is_grad_enabled())


def _run_whole(model: Any, stack: Stack, given: dict[str, Any], cache: Any) -> Any:
    has_routers = "router_logits" in (model._can_record_outputs or ())
    output = MoeModelOutputWithPast if has_routers else BaseModelOutputWithPast
    recorded = {name: given[name] for name in _RECORDED if name in given}
    return _recorded_pass(model, stack.decoder, given, output, cache, **recorded)


@capture_outputs  # type: ignore[untyped-decorator]
def _recorded_pass(model: Any, decoder: nn.Decoder, given: dict[str, Any], output: Any, cache: Any, **_: Any) -> Any:
    weights, x = ModuleWeights(model), given.get("inputs_embeds")
    if x is None:
        x = decoder.embedding(weights, given["input_ids"])
    elif MASTER in vars(model):
        x = x.to(torch.bfloat16)
    hidden = decoder.hidden_states(weights, x, given["samebits_batch"].value)
    name = next(field.name for field in dataclasses.fields(output) if "Cache" in str(field.type))
    return output(last_hidden_state=hidden, **{name: cache})
