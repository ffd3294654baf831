"""What a patch would do to each module. All that a patch refuses is found here, before anything changes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits import runtime
from samebits.hf import weights
from samebits.hf.families import COMMON_PARTS, FAMILY_PARTS, INNER_PARTS, Parts, full_name
from samebits.hf.layers.base import Setting, dtype_name, stock_class
from samebits.hf.layers.experts import Experts, Router
from samebits.hf.layers.linear import Linear
from samebits.hf.layers.rotary import Rotary
from samebits.hf.support import attention_layers, check_model, head_dim, refusal

# Projections to gates. They are tiny and sensitive, and published checkpoints leave them in 16 bits too.
_GATES = ("shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b")
_MATRICES = Linear, Router, Experts


@dataclass
class Plan:
    replacements: dict[nn.Module, type] = field(default_factory=dict)
    to_quantize: list[nn.Module] = field(default_factory=list)
    decoders: list[nn.Module] = field(default_factory=list)  # the families' stacks of layers
    left: list[str] = field(default_factory=list)  # what stays on PyTorch, and may depend on the batch
    kernels: set[runtime.Kernel] = field(default_factory=set)


def make_plan(model: PreTrainedModel, quantize: str | None, gdn: str) -> Plan:
    _check_options(quantize, gdn)
    check_model(model)
    plan, dtype, head = Plan(), dtype_name(model.dtype), model.get_output_embeddings()  # type: ignore[no-untyped-call]
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    for name, module, parts in _walk("", model, in_family=False):
        cls = stock_class(module)
        label, part = f"{name} ({cls.__name__})", parts.get(full_name(cls))
        if reason := _why_left(module, parts):
            _check_left(label, module)
            plan.left.append(reason)
            continue
        if full_name(cls) in FAMILY_PARTS and "rotary_emb" in module._modules:
            plan.decoders.append(module)
        if part is None:
            continue

        plan.replacements[module], format = part, None
        if issubclass(part, _MATRICES):
            format = _checked_format(label, module, quantize)
            kept = part is Router or module is head or name.endswith(_GATES)
            if quantize and not format and not kept and embeddings.isdisjoint(map(id, module.parameters())):
                plan.to_quantize.append(module)
                format = quantize
        try:
            plan.kernels.update(part.kernels(module, Setting(dtype, format, gdn == "chunked")))
        except ValueError as error:
            raise refusal(f"{label}{f' in {format}' if format else ''}: {error}") from error

    plan.left = list(dict.fromkeys(plan.left))
    for dim in {head_dim(layer) for _, layer in attention_layers(model)}:
        shape = 1, 2, 1, dim
        plan.kernels.update(runtime.attention_kernels(shape, shape, shape, dtype))
    if head is not None and not plan.left:
        plan.kernels.update(runtime.row_kernels("sample", head.out_features, dtype))
        plan.kernels.update(
            runtime.row_kernels("log_softmax", head.out_features, dtype, out_dtype="float32", index=True)
        )
    return plan


def _check_options(quantize: object, gdn: object) -> None:
    formats = list(weights.ACTIVATION_FORMATS)
    if quantize not in (None, *formats):
        raise ValueError(f"quantize is {quantize!r}; it must be None or one of {', '.join(map(repr, formats))}")
    if gdn not in ("recurrent", "chunked"):
        raise ValueError(f"gdn is {gdn!r}; it must be 'recurrent' or 'chunked'")


def _walk(name: str, module: nn.Module, in_family: bool) -> Iterator[tuple[str, nn.Module, Parts]]:
    """Each module, with the table that has its class, or else an empty one."""
    cls = full_name(stock_class(module))
    tables = FAMILY_PARTS, COMMON_PARTS, INNER_PARTS if in_family else {}
    parts = next((table for table in tables if cls in table), {})
    yield name, module, parts
    for child_name, child in module.named_children():
        yield from _walk(f"{name}.{child_name}".lstrip("."), child, bool(parts) and parts is not COMMON_PARTS)


def _why_left(module: Any, parts: Parts) -> str | None:
    cls = stock_class(module)
    if not parts:
        return cls.__name__
    if "forward" in vars(module):
        return f"{cls.__name__} with a replaced forward"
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


def _checked_format(label: str, module: Any, quantize: str | None) -> str | None:
    """The format that the module's matrices have already."""
    format, dtype = weights.format_of(module), getattr(module, weights.names(module)[0]).dtype
    if format is None and dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"{label} has {dtype} weights, and samebits.hf needs BF16 or FP16: "
            "load the model with from_pretrained(..., dtype=torch.bfloat16)"
        )
    if format and quantize not in (None, format):
        raise refusal(f"quantize={quantize!r} for {label}, which is in {format} already")
    if format and stock_class(module).__module__ == weights.FP8_MODULES:
        blocks, scheme = module.block_size, module.activation_scheme
        if tuple(blocks or ()) != (128, 128) or scheme != "dynamic":
            raise refusal(f"{label}, with blocks of {blocks} and {scheme} activations: only 128 x 128 and dynamic")
    return format
