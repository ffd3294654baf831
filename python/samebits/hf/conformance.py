"""Checks that the installed transformers computes what a family's description does.

Its version says nothing either way. A stock pass that reads a setting we don't know is named by that setting, however
small its effect. One that computes something else from the same settings fails a trial on a miniature.
"""

import contextlib
import copy
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

from samebits import nn
from samebits.hf import arguments
from samebits.hf.replacement import stock_class
from samebits.hf.support import refusal
from samebits.nn.families import BUILT_IN, REGISTERED

# A description need not read these. They show in the weights' shapes, or each call heeds them, or they change nothing.
_ACCOUNTED_FOR = re.compile(
    r"(?!.*(window|chunk))\w+_(size|bias|token_id|dropout|pdrop)|\w*(num|n)_\w*experts|linear_\w+_dim|_\w+"
    r"|max_position_embeddings|partial_rotary_factor|use_cache|use_sliding_window|router_jitter_noise|dtype|is_causal"
)
_HEADS = "ForCausalLM", "ForSequenceClassification"
_HEAD_NAMES = frozenset(
    {"model", "lm_head", "score", "config", "training", "dtype", "pad_token_id", *arguments.NEUTRAL_HEAD}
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
    "n_routed_experts": 4,
    "sliding_window": 4,
}
_AT_MOST = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_ROWS, _CUTS = 5, (5, 1, 2)  # a prompt, a decode step, and a chunk on top of them
_TOLERANCE = 0.02  # several times what FP16 loses in a miniature
_passed: set[tuple[object, ...]] = set()
_unwrapping = threading.Lock()


def check_settings(twin: Any, read: set[str]) -> None:
    """Raises if the stock model has an option that is on, and that the family's description has not `read`."""
    classes = {type(module) for module in twin.modules() if not type(module).__module__.startswith("torch.")}
    names = set().union(*(names_read(cls, method) for cls in classes for method in ("__init__", "forward")))
    for name, value in vars(twin.config).items():
        if name in names - read and value is not None and value is not False and not _ACCOUNTED_FOR.fullmatch(name):
            raise ValueError(f"its stock pass uses {name!r}, and ours would not; {_advice(twin.config)}")
    for cls in classes:
        for name, parameter in arguments.parameters(cls.forward).items():
            if parameter.default not in (None, parameter.empty) and name not in arguments.BYSTANDERS:
                raise ValueError(f"{cls.__name__} has the argument {name!r}, and ours has not; {_advice(twin.config)}")


def is_known_head(model: Any, decoder: nn.Decoder) -> bool:
    """Raises if the stock pass of a known head does more than we know of. `score` applies the head itself."""
    cls = stock_class(model)
    if not cls.__name__.endswith(_HEADS) or cls.__module__ != stock_class(model.base_model).__module__:
        return False
    settings = vars(model.config) | vars(model) | model._parameters | model._buffers | model._modules
    used = {name: settings[name] for name in sorted(names_read(cls, "forward") & settings.keys())}
    described = {"final_logit_softcapping": decoder.logit_softcap, "logits_scaling": 1 / decoder.logit_scale}
    for name, value in used.items():
        if value not in (None, False) and (name not in _HEAD_NAMES or not _is_close(value, described.get(name, value))):
            raise refusal(f"{cls.__name__}: its stock pass uses {name!r}, and ours would not; {_advice(model.config)}")
    return True


def _is_close(first: Any, second: Any) -> bool:
    return first is second or (second is not None and abs(first - second) <= 1e-9 * abs(first))


def _advice(config: Any) -> str:
    if config.model_type in BUILT_IN:
        return f"upgrade samebits, whose layers predate this change in transformers {transformers.__version__}"
    return "mend the description that was given to register_family"


def names_read(cls: type, method: str) -> set[str]:
    """The attributes that a method's code names, and those of the class's own methods that it calls."""
    names, waiting = set[str](), [method]
    while waiting:
        new = _names(inspect.unwrap(getattr(cls, waiting.pop())).__code__) - names
        names |= new
        waiting += [
            x for x in new if isinstance(getattr(cls, x, None), FunctionType) and not hasattr(PreTrainedModel, x)
        ]
    return names


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    """A string may be the name that `getattr` takes."""
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(strings if "getattr" in code.co_names else (), *inner)


def plain_config(config: Any) -> Any:
    """A copy for building a stock model."""
    config = copy.deepcopy(config)
    config.pad_token_id = None
    config._attn_implementation = config._experts_implementation = "eager"
    vars(config).pop("quantization_config", None)
    return config


def check_miniature(stack: Any, patch: Callable[[Any], None]) -> None:
    """Runs a small random model of the stack's class and config on the CPU, stock and after `patch`."""
    cls, config, advice = stock_class(stack), _shrunk(stack.config), _advice(stack.config)
    passes = frozenset(stock_class(module).forward for module in stack.modules())
    if (key := (cls, passes, REGISTERED.get(config.model_type), config.to_json_string(use_diff=False))) in _passed:
        return
    what = f"this {cls.__name__}: on a miniature of it,"
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            model, ids = _miniature(cls, config)
            with reference_functions(cls):
                theirs, their_length = _run(model, ids)
            for weight in model.parameters():
                weight.data = weight.data.half()
            patch(model)
            ours, our_length = _run(model, ids)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise refusal(f"{what} a pass fails with {error!r}; {advice}") from error

    # A near tie in a router may send one row's token to another expert, so the median row decides.
    distance = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).amax(1).quantile(0.5))
    if not distance <= _TOLERANCE:
        raise refusal(f"{what} our layers are {distance:.0%} from the stock ones; {advice}")
    if our_length != their_length:
        raise refusal(f"{what} our layers leave {our_length} tokens in a cache, and not {their_length}; {advice}")
    _passed.add(key)


def _shrunk(config: Any) -> Any:
    config = plain_config(config)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads_fill_it = config.hidden_size == config.num_attention_heads * config.head_dim  # which OLMoE relies on
    parts = [part for layer in nn.describe(config).layers for part in layer.parts()]
    has_windows = any(getattr(part, "window", None) for part in parts)  # or else only the cache would heed the setting
    for name, size in _SIZES.items():
        if getattr(config, name, None) and (has_windows or name != "sliding_window"):
            setattr(config, name, size)
    if heads_fill_it:
        config.hidden_size = config.num_attention_heads * config.head_dim
    for name, most in _AT_MOST.items():
        if getattr(config, name, None):
            setattr(config, name, min(most, getattr(config, name)))
    vars(config).pop("is_causal", None)  # a cache is of no use without it
    config.num_hidden_layers = 2
    if kinds := list(dict.fromkeys(getattr(config, "layer_types", None) or ())):
        config.num_hidden_layers = max(2, len(kinds))
        config.layer_types = (kinds * 2)[: config.num_hidden_layers]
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
def reference_functions(cls: type) -> Iterator[None]:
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
