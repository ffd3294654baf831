"""Checks that the installed transformers computes what our layers were written to compute.

Its version says nothing either way. A stock pass that reads a setting we don't know is refused by that setting's name,
however small its effect. One that computes something else from the same settings fails a trial on a miniature.
"""

import contextlib
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
import transformers
from torch import nn
from transformers import DynamicCache

from samebits.hf import arguments
from samebits.hf.layers.base import Replacement, stock_class
from samebits.hf.support import refusal

_UPGRADE = f"upgrade samebits, whose layers predate this change in transformers {transformers.__version__}"
_EVERY_MODULE = frozenset({"config", "training", "_attn_implementation", "_experts_implementation", "dtype"})
_HEAD = frozenset(
    {"model", "lm_head"}
    # These serve the losses.
    | {"vocab_size", "num_experts", "num_experts_per_tok", "output_router_logits", "router_aux_loss_coef"}
)

# A miniature keeps every other setting of its model, known to us or not.
_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 4,
}
_ROWS, _CUTS = 5, (5, 1, 2)  # a prompt, a decode step, and a chunk on top of them
_TOLERANCE = 0.02  # several times what FP16 loses in a miniature
_passed: set[tuple[object, ...]] = set()
_unwrapping = threading.Lock()


def check_settings(module: Any, replacement: type[Replacement]) -> None:
    """Raises if the stock pass has an option that is on and that `replacement` would ignore."""
    if replacement.reads is None:
        return
    _check_reads(module, replacement.reads)
    ours = arguments.parameters(replacement.forward)
    for name, parameter in arguments.parameters(stock_class(module).forward).items():
        if parameter.default not in (None, parameter.empty) and name not in ours and name not in arguments.BYSTANDERS:
            raise ValueError(f"its stock pass has the argument {name!r}, and ours has not; {_UPGRADE}")


def check_head(model: Any) -> None:
    """`score` applies a language model's head itself, so the stock pass may not scale or cap the logits."""
    _check_reads(model, _HEAD)


def _check_reads(module: Any, known: frozenset[str]) -> None:
    names = _names_read(stock_class(module), "forward", set())
    settings = vars(module) | module._parameters | module._buffers | module._modules
    if "config" in names:
        settings = vars(module.config) | settings
    for name in sorted((names & settings.keys()) - known - _EVERY_MODULE):
        if settings[name] is not None and settings[name] is not False:
            raise ValueError(f"its stock pass uses {name!r}, and ours would not; {_UPGRADE}")


def _names_read(cls: type, method: str, names: set[str]) -> set[str]:
    """Adds the attributes that a method's code names, and those of the class's own methods that it calls."""
    for name in set(_names(inspect.unwrap(getattr(cls, method)).__code__)) - names:
        names.add(name)
        if isinstance(getattr(cls, name, None), FunctionType) and not hasattr(nn.Module, name):
            _names_read(cls, name, names)
    return names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def check_miniature(decoder: Any, patch: Callable[[Any], None]) -> None:
    """Runs a small random model of the decoder's class and config on the CPU, stock and after `patch`."""
    cls, config = stock_class(decoder), _shrunk(decoder)
    passes = frozenset(stock_class(module).forward for module in decoder.modules())
    if (key := (cls, passes, config.to_json_string(use_diff=False))) in _passed:
        return
    what = f"this {cls.__name__}: on a miniature of it,"
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            model, ids = _miniature(cls, config)
            with _reference_functions(cls):
                theirs, their_length = _run(model, ids)
            for weight in model.parameters():
                weight.data = weight.data.half()
            patch(model)
            ours, our_length = _run(model, ids)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise refusal(f"{what} a pass fails with {error!r}; {_UPGRADE}") from error

    # A near tie in a router may send one row's token to another expert, so the median row decides.
    distance = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).amax(1).quantile(0.5))
    if not distance <= _TOLERANCE:
        raise refusal(f"{what} our layers are {distance:.0%} from the stock ones; {_UPGRADE}")
    if our_length != their_length:
        raise refusal(f"{what} our layers leave {our_length} tokens in a cache, and not {their_length}; {_UPGRADE}")
    _passed.add(key)


def _shrunk(decoder: Any) -> Any:
    config = copy.deepcopy(decoder.config)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, size in _SIZES.items():
        if getattr(config, name, None):
            setattr(config, name, size)
    config.num_hidden_layers = 2
    if kinds := list(dict.fromkeys(getattr(config, "layer_types", None) or ())):
        config.num_hidden_layers = max(2, len(kinds))
        config.layer_types = (kinds * 2)[: config.num_hidden_layers]
    config.pad_token_id = None
    config._attn_implementation = config._experts_implementation = "eager"
    vars(config).pop("quantization_config", None)
    return config


def _miniature(cls: type, config: Any) -> tuple[Any, torch.Tensor]:
    """In FP32, with weights that FP16 holds exactly and that give every term of a layer its say. Also its input."""
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]):  # the constructor draws from the user's generator
        model = cls(config).eval()
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator, dtype=torch.float32)
        if "norm" in name:
            values = weight.data + 0.2 * values
        elif name.endswith("A_log"):
            values -= 2  # a state that lasts
        elif "embed" not in name:
            values *= weight.shape[-1] ** -0.5
        weight.data = values.half().float()
    return model, torch.randint(config.vocab_size, (_ROWS, sum(_CUTS)), generator=generator)


@contextlib.contextmanager
def _reference_functions(cls: type) -> Iterator[None]:
    """Has a family call its PyTorch functions. Where FLA is installed, their wrappers may hand it CPU tensors."""
    names = vars(sys.modules[cls.__module__])
    with _unwrapping:
        wrapped = {name: x for name, x in names.items() if hasattr(x, "__wrapped__") and x.__module__ == cls.__module__}
        names.update({name: inspect.unwrap(function) for name, function in wrapped.items()})
        try:
            yield
        finally:
            names.update(wrapped)


def _run(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The hidden states, and the length that the cache then reports."""
    cache = DynamicCache(config=model.config)
    options = {arguments.cache_parameter(stock_class(model).forward): cache, "use_cache": True, "return_dict": True}
    states = [model(part, **options).last_hidden_state for part in ids.split(_CUTS, 1)]  # type: ignore[no-untyped-call]
    return torch.cat(states, 1).float(), int(cache.get_seq_length())
