"""What a patch would do to each module. All that a patch refuses is found here, before anything changes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits import runtime
from samebits.hf import arguments, calls, weights
from samebits.hf.conformance import check_head, check_settings
from samebits.hf.families import COMMON_PARTS, FAMILY_PARTS, INNER_PARTS, LORA, LORA_PARTS, Parts, full_name
from samebits.hf.layers.base import Replacement, Setting, dtype_name, stock_class
from samebits.hf.layers.experts import Experts, Router
from samebits.hf.layers.linear import Linear
from samebits.hf.layers.rotary import Rotary
from samebits.hf.support import attention_layers, check_fp8_scheme, check_model, head_dim, refusal

# Projections to gates. They are tiny and sensitive, and published checkpoints leave them in 16 bits too.
_GATES = ("shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b")
_MATRICES = Linear, Router, Experts


@dataclass
class Plan:
    replacements: dict[nn.Module, type[Replacement]] = field(default_factory=dict)
    to_quantize: dict[nn.Module, str] = field(default_factory=dict)
    decoders: list[nn.Module] = field(default_factory=list)  # the families' stacks of layers
    left: dict[nn.Module, str] = field(default_factory=dict)  # what stays on PyTorch, and may depend on the batch
    kernels: set[runtime.Kernel] = field(default_factory=set)


def make_plan(model: PreTrainedModel, quantize: str | None, gdn: str, whole: bool = True) -> Plan:
    """The model may be patched already, wholly or in part."""
    _check_options(quantize, gdn)
    check_model(model, whole)
    _check_type("the model", model.dtype)
    plan, dtype, head = Plan(), dtype_name(model.dtype), model.get_output_embeddings()  # type: ignore[no-untyped-call]
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = set() if head is None else set(head.modules())  # an adapter may wrap it

    for name, module, parts in _walk("", model, (FAMILY_PARTS, COMMON_PARTS)):
        cls = stock_class(module)
        label, part = f"{name} ({cls.__name__})", parts.get(full_name(cls))
        if reason := _why_left(module, parts):
            _check_left(label, module)
            plan.left[module] = reason
            continue
        if full_name(cls) in FAMILY_PARTS and "rotary_emb" in module._modules:
            _check_decoder(cls)
            plan.decoders.append(module)
        if full_name(cls) in FAMILY_PARTS and "lm_head" in module._modules:
            with _blamed_on(cls.__name__):
                check_head(module)
        if part is None:
            continue

        plan.replacements[module], format = part, None
        if issubclass(part, _MATRICES):
            format = _checked_format(label, module, quantize, model.dtype)
            kept = part is Router or module in heads or name.removesuffix(".base_layer").endswith(_GATES)
            if quantize and not format and not kept and embeddings.isdisjoint(map(id, module.parameters())):
                plan.to_quantize[module] = format = quantize
        with _blamed_on(f"{label} in {format}" if format else label):
            check_settings(module, part)
            plan.kernels.update(part.kernels(module, Setting(dtype, format, gdn == "chunked")))

    for dim in {head_dim(layer) for _, layer in attention_layers(model)}:
        shape = 1, 2, 1, dim
        plan.kernels.update(runtime.attention_kernels(shape, shape, shape, dtype))
    if head is not None and not plan.left:
        plan.kernels.update(runtime.row_kernels("sample", head.out_features, dtype))
        plan.kernels.update(
            runtime.row_kernels("log_softmax", head.out_features, dtype, out_dtype="float32", index=True)
        )
    return plan


@contextlib.contextmanager
def _blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise refusal(f"{label}: {error}") from error


def _check_options(quantize: object, gdn: object) -> None:
    formats = list(weights.ACTIVATION_FORMATS)
    if quantize not in (None, *formats):
        raise ValueError(f"quantize is {quantize!r}; it must be None or one of {', '.join(map(repr, formats))}")
    if gdn not in ("recurrent", "chunked"):
        raise ValueError(f"gdn is {gdn!r}; it must be 'recurrent' or 'chunked'")


def _check_type(label: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"{label} has {dtype} weights, and samebits.hf needs BF16 or FP16: "
            "load the model with from_pretrained(..., dtype=torch.bfloat16)"
        )


def _check_decoder(cls: type[nn.Module]) -> None:
    """Under another name, one of these would slip past `calls.run_stack`."""
    for name in calls.INPUTS:
        if name not in arguments.parameters(cls.forward):
            raise refusal(f"{cls.__name__}, whose forward has no argument {name!r}; upgrade samebits")


def _walk(name: str, module: nn.Module, tables: tuple[Parts, ...]) -> Iterator[tuple[str, nn.Module, Parts]]:
    """Each module, with the table that has its class, or else an empty one."""
    cls = full_name(stock_class(module))
    parts = next((table for table in tables if cls in table), {})
    yield name, module, parts
    for child_name, child in module.named_children():
        inner: tuple[Parts, ...] = FAMILY_PARTS, COMMON_PARTS
        if parts is LORA_PARTS or (cls == LORA and child_name != "base_layer"):
            inner = (LORA_PARTS,)
        elif parts and parts is not COMMON_PARTS:
            inner += (INNER_PARTS,)
        yield from _walk(f"{name}.{child_name}".lstrip("."), child, inner)


def _why_left(module: Any, parts: Parts) -> str | None:
    cls = stock_class(module)
    if not parts:
        return cls.__name__
    if isinstance(module, Replacement) and "stock" not in vars(type(module)):
        return f"{type(module).__name__}, a subclass of a patched module"
    if "forward" in vars(module):
        return f"{cls.__name__} with a replaced forward"
    if full_name(cls) == LORA and (variants := module.lora_variant):
        return f"PEFT's {type(next(iter(variants.values()))).__name__}"
    part = parts[full_name(cls)]
    if part and issubclass(part, Rotary) and ("dynamic" in module.rope_type or module.rope_type == "longrope"):
        return f"{module.rope_type} RoPE, which depends on the batch's longest sequence"
    return None


def _check_left(label: str, module: nn.Module) -> None:
    """A product of matrices may not stay on PyTorch."""
    if isinstance(module, nn.Embedding) or all(weight.ndim < 2 for weight in module.parameters(recurse=False)):
        return
    if "forward" in vars(module):
        raise refusal(f"{label}, whose forward was replaced, as offloading or a device_map over several GPUs does")
    advice = "; load the checkpoint with samebits.hf.load" if type(module).__name__.startswith("Mxfp4") else ""
    raise refusal(f"{label}: it is not a plain nn.Linear, so its products would stay on PyTorch{advice}")


def _checked_format(label: str, module: Any, quantize: str | None, model_dtype: torch.dtype) -> str | None:
    """The format that the module's matrices have already."""
    format, name = weights.format_of(module), weights.names(module)[0]
    if format is None:
        dtype = getattr(module, name).dtype
        _check_type(label, dtype)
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
