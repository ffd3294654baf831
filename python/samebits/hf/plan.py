"""What a patch would do to each module. All that a patch refuses is found before anything changes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from samebits import nn
from samebits.hf import conformance, lora, matching, modules, sharding, weights
from samebits.hf.replacement import Replacement, full_name, stock_class
from samebits.hf.support import check_fp8_scheme, check_model, refusal
from samebits.hf.wrappers import has_own_forward

# Marks a module whose forward transformers took from the Hub, as it does by default on a GPU. A patch undoes that.
HUB_KERNEL = "_kernel_repo"
# Projections to gates. They are tiny and sensitive, and published checkpoints leave them in 16 bits too.
_GATES = ("shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b")
# These only look up, hold or pass on.
_PLAIN = torch.nn.Embedding, torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Identity
_TRAINED_COPY = "peft.utils.other.ModulesToSaveWrapper"  # which PEFT puts around a classification head
# A model that keeps its stock layers still needs these parts, because they hold matrices.
_WITH_MATRICES = nn.Router, nn.Experts, nn.GatedDeltaNet


@dataclass
class Plan:
    """The changes, by module.

    Attributes:
        matches: For each stack of layers whose family has a description.
        whole: Those of them that `samebits.nn` runs from end to end.
        left: What stays on PyTorch, and so may depend on the batch.
        masters: Those whose FP32 parameters compute in BF16.
    """

    replacements: dict[Module, type[Replacement]] = field(default_factory=dict)
    parts: dict[Module, nn.Part] = field(default_factory=dict)
    to_quantize: dict[Module, str] = field(default_factory=dict)
    matches: dict[Module, matching.Match] = field(default_factory=dict)
    whole: set[Module] = field(default_factory=set)
    left: dict[Module, str] = field(default_factory=dict)
    masters: set[Module] = field(default_factory=set)


def make_plan(
    model: PreTrainedModel, quantize: str | None, gdn: str, is_root: bool = True, adapters: str = "separate"
) -> Plan:
    """The model may be patched already, wholly or in part."""
    _check_options(quantize, gdn, adapters)
    check_model(model, is_root)
    has_masters = _has_masters(model) and not quantize
    if not has_masters:
        check_type("the model", model.dtype)
    plan, reasons = Plan(), {}
    for stack in filter(is_stack, model.modules()):
        try:
            plan.matches[stack] = matching.match(stack)
        except ValueError as error:
            reasons[stack] = str(error)

    walk = list(_walk("", model, False))
    for name, module, in_lora in walk:
        if reason := _why_left(plan, module, in_lora):
            plan.left[module] = f"{reason} ({reasons[module]})" if module in reasons else reason
            _check_left(f"{name} ({stock_class(module).__name__})", module, list(reasons.values()))
        elif replacement := lora.PARTS[stock_class(module)] if in_lora else _linear_class(module):
            plan.replacements[module] = replacement
    for stack, match in plan.matches.items():
        _bind(plan, stack, match)
    if has_masters and plan.left:
        check_type(f"the model, in which {next(iter(plan.left.values()))} stays on PyTorch,", torch.float32)
    plan.masters = {module for _, module, in_lora in walk if has_masters and not in_lora}
    _plan_matrices(plan, model, [(name, module) for name, module, _ in walk], quantize)
    for name, module, _ in walk if adapters == "merged" else ():
        if full_name(module) == lora.LAYER and module not in plan.left:
            _check_mergeable(name, module, plan)
            plan.replacements[module] = lora.Merged
    return plan


def _has_masters(model: PreTrainedModel) -> bool:
    """FSDP may hold them while the first weight, which gives the model's type, is gathered in BF16."""
    if model.dtype != torch.bfloat16:
        return model.dtype == torch.float32
    return any(sharding.is_shard(x) and x.dtype == torch.float32 for x in model.parameters())


def _check_mergeable(name: str, layer: Any, plan: Plan) -> None:
    if weights.format_of(layer.base_layer) or layer.base_layer in plan.to_quantize:
        raise refusal(f"adapters='merged' for {name}, whose weight is quantized")
    if any(x.weight is layer.base_layer.weight for x in plan.parts if isinstance(x, torch.nn.Embedding)):
        raise refusal(f"adapters='merged' for {name}, whose weight is tied to the embedding, which a merge changes too")
    if any(layer.lora_bias.values()):
        raise refusal(f"adapters='merged' for {name}, which has a lora_bias")


def is_stack(module: Module) -> bool:
    """Whether it is a model that has no other model inside it, such as `LlamaModel`."""
    return isinstance(module, PreTrainedModel) and sum(isinstance(x, PreTrainedModel) for x in module.modules()) == 1


def _walk(name: str, module: Module, in_lora: bool) -> Iterator[tuple[str, Module, bool]]:
    """Each module, and whether it is one of a LoRA layer's own."""
    yield name, module, in_lora
    for key, child in module.named_children():
        is_adapter = full_name(module) == lora.LAYER and key != "base_layer"
        yield from _walk(f"{name}.{key}".lstrip("."), child, in_lora or is_adapter)


def _linear_class(module: Module) -> type[Replacement] | None:
    return modules.Linear if full_name(module) in matching.LINEARS else None


def _why_left(plan: Plan, module: Any, in_lora: bool) -> str | None:
    cls = stock_class(module)
    for match in plan.matches.values():
        if module in match.strangers:
            return match.strangers[module]
    if not _is_known(plan, module, in_lora):
        return cls.__name__
    if isinstance(module, Replacement) and "stock" not in vars(sharding.own_class(module)):
        return f"{type(module).__name__}, a subclass of a patched module"
    if "forward" in vars(module) and HUB_KERNEL not in vars(module):
        if isinstance(module, PreTrainedModel) and has_own_forward(module):
            return (
                None if isinstance(module, Replacement) else f"{cls.__name__} that accelerate prepared before the patch"
            )
        return f"{cls.__name__} with a replaced forward"
    if full_name(module) == lora.LAYER and (variants := module.lora_variant):
        return f"PEFT's {type(next(iter(variants.values()))).__name__}"
    return None


def _is_known(plan: Plan, module: Any, in_lora: bool) -> bool:
    if in_lora:
        return stock_class(module) in lora.PARTS
    if isinstance(module, PreTrainedModel) and module.base_model is not module:
        return module.base_model in plan.matches and conformance.is_known_head(
            module, plan.matches[module.base_model].decoder
        )
    is_native = any(module in match.native for match in plan.matches.values())
    return (
        is_native
        or stock_class(module) in _PLAIN
        or full_name(module) in (*matching.LINEARS, lora.LAYER, _TRAINED_COPY)
    )


def _check_left(label: str, module: Module, reasons: list[str]) -> None:
    """A product of matrices may not stay on PyTorch."""
    if isinstance(module, torch.nn.Embedding) or all(x.ndim < 2 for x in module.parameters(recurse=False)):
        return
    if "forward" in vars(module):
        raise refusal(f"{label}, whose forward was replaced, as offloading or a device_map over several GPUs does")
    advice = "; load the checkpoint with samebits.hf.load" if type(module).__name__.startswith("Mxfp4") else ""
    cause = "".join(f"this model ({reason}), because of " for reason in reasons[:1])
    raise refusal(f"{cause}{label}: it is not a plain nn.Linear, so its products would stay on PyTorch{advice}")


def _bind(plan: Plan, stack: Module, match: matching.Match) -> None:
    if is_whole := plan.left.keys().isdisjoint(stack.modules()):
        plan.whole.add(stack)
    for module, part in match.parts.items():
        for name, inner in module.named_modules() if isinstance(part, nn.Layer) else ():
            if name and sharding.is_unit(inner):
                raise refusal(
                    f"an FSDP unit inside a layer ({part.name}.{name}), whose FP32 inputs and results FSDP may round"
                )
        if not (is_whole or isinstance(part, _WITH_MATRICES)):
            continue
        if strangers := [plan.left[inner] for inner in module.modules() if inner in plan.left]:
            raise refusal(
                f"a {stock_class(module).__name__} that would run without its stock pass, with {strangers[0]}"
            )
        for inner in module.modules() if not is_whole else [module]:
            if inner in match.parts:
                plan.parts[inner] = match.parts[inner]
                plan.replacements[inner] = modules.bound_class(match.parts[inner], is_whole)


def _plan_matrices(plan: Plan, model: Any, named: list[tuple[str, Module]], quantize: str | None) -> None:
    """Checks their types, and picks those to quantize."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = model.get_output_embeddings() or model._modules.get("score")
    heads = set() if head is None else set(head.modules())  # an adapter may wrap it
    for name, module in named:
        if plan.replacements.get(module) is not modules.Linear and not isinstance(plan.parts.get(module), nn.Experts):
            continue
        format = _checked_format(
            f"{name} ({stock_class(module).__name__})",
            module,
            quantize,
            weights.working_dtype(model),
            module in plan.masters,
        )
        kept = module in heads or name.removesuffix(".base_layer").endswith(_GATES)
        if quantize and not format and not kept and embeddings.isdisjoint(map(id, module.parameters())):
            plan.to_quantize[module] = quantize


def _check_options(quantize: object, gdn: object, adapters: object) -> None:
    formats = list(nn.weights.INPUT_FORMATS)
    if quantize not in (None, *formats):
        raise ValueError(f"quantize is {quantize!r}; it must be None or one of {', '.join(map(repr, formats))}")
    if gdn not in ("recurrent", "chunked"):
        raise ValueError(f"gdn is {gdn!r}; it must be 'recurrent' or 'chunked'")
    if adapters not in ("separate", "merged"):
        raise ValueError(f"adapters is {adapters!r}; it must be 'separate' or 'merged'")


def check_type(label: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"{label} has {dtype} weights, and samebits.hf needs BF16 or FP16: "
            "load the model with from_pretrained(..., dtype=torch.bfloat16). FP32 master weights run under "
            "torch.autocast to BF16, in a model that is wholly patched and not quantized"
        )


def _checked_format(
    label: str, module: Any, quantize: str | None, model_dtype: torch.dtype, is_master: bool
) -> str | None:
    """The format that the module's matrices have already."""
    format, name = weights.format_of(module), weights.names(module)[0]
    if format is None:
        dtype = getattr(module, name).dtype
        dtype = torch.bfloat16 if is_master and dtype == torch.float32 else dtype
        check_type(label, dtype)
        if dtype != model_dtype:
            raise TypeError(f"{label} has {dtype} weights in a model of {model_dtype}; give them all one type")
        # Where a checkpoint leaves an FP8 module in 16 bits, its unused scales stay in FP32.
        if getattr(module._parameters.get(f"{name}_scale_inv"), "dtype", None) == dtype:
            raise refusal(f"{label}, whose FP8 weights were cast to {dtype} without their scales; load it again")
    if format and quantize not in (None, format):
        raise refusal(f"quantize={quantize!r} for {label}, which is in {format} already")
    if format and not weights.is_ours(module):
        _check_fp8(label, module)
    return format


def _check_fp8(label: str, module: Any) -> None:
    check_fp8_scheme(label, module.block_size, module.activation_scheme)
    for name in weights.names(module):
        data, scale = weights.tensors(module, name).values()
        if problem := weights.fp8_problem(name, data, scale):
            raise refusal(f"{label}: {problem}")
