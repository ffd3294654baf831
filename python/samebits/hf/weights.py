"""A module's weight matrices as operands, plain or quantized.

A quantized matrix NAME keeps its elements in the parameter NAME, and its scales in NAME_scale_inv, as transformers' FP8
modules do. So it follows the model from one device to another. While the model is patched, these tensors are sealed.
The host keeps a copy of a static NAME_input_scale, so that no pass asks the device which matrices share their input.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.sealed import WRITE, Sealed, unsealed
from samebits.hf.sharding import is_sharded
from samebits.hf.support import refusal
from samebits.nn.weights import Matrix, bias_name

FP8_MODULES = "transformers.integrations.finegrained_fp8"
SUFFIXES = "", "_scale_inv", "_global_scale", "_input_scale"  # of a quantized matrix's parameters
_FORMAT = "_samebits_format"
_INPUTS = "_samebits_inputs"
_SEALED = "_samebits_sealed"
MASTER = "_samebits_master"  # marks a module whose FP32 parameters compute in BF16, and may hold their rounded copies


def names(module: nn.Module) -> tuple[str, ...]:
    return ("gate_up_proj", "down_proj") if "down_proj" in module._parameters else ("weight",)


def format_of(module: nn.Module) -> str | None:
    if format := vars(module).get(_FORMAT):
        return str(format)
    if is_sealed(module):
        return "fp8_128x128"
    # Of transformers' FP8 modules, a checkpoint may leave some in 16 bits.
    is_fp8 = "block_size" in vars(module) and module._parameters.get(f"{names(module)[0]}_scale_inv") is not None
    return "fp8_128x128" if is_fp8 and getattr(module, names(module)[0]).itemsize == 1 else None


def fp8_problem(name: str, data: torch.Tensor, scale: torch.Tensor) -> str | None:
    """What keeps these from being a matrix with a scale for each block of 128 x 128."""
    if data.dtype != torch.float8_e4m3fn:
        return f"{name} has scales and is {data.dtype}; it must be torch.float8_e4m3fn"
    blocks = [*data.shape[:-2], *(-(-size // 128) for size in data.shape[-2:])]
    if list(scale.shape) != blocks or not scale.is_floating_point():
        return f"{name}_scale_inv is {scale.dtype} of shape {list(scale.shape)}; it must be floats of shape {blocks}"
    return None


def is_ours(module: nn.Module) -> bool:
    """Whether its matrices are quantized in a layout that transformers' loaders don't know."""
    return _FORMAT in vars(module)


def is_sealed(module: nn.Module) -> bool:
    return _SEALED in vars(module)


def sealed_matrices(module: nn.Module) -> dict[str, tuple[str, ...]]:
    """For each, the names of its parameters."""
    return dict(vars(module).get(_SEALED, {}))


def sealed_keys(module: nn.Module) -> list[str]:
    return [key for keys in sealed_matrices(module).values() for key in keys]


def is_transposed(module: nn.Module) -> bool:
    """Whether its 16-bit matrices are stored as `[E, K, N]`."""
    return bool(vars(module).get("is_transposed"))


def tensors(module: nn.Module, name: str) -> dict[str, torch.Tensor]:
    """A quantized matrix's elements and scales, in the order of `SUFFIXES`, with no copy and no seal."""
    parameters: dict[str, Any] = module._parameters
    if not is_sealed(module):
        return {key: unsealed(parameters[key]) for end in SUFFIXES if parameters.get(key := name + end) is not None}
    found, seal = {}, getattr(parameters.get(name), "seal", None)
    for key in vars(module)[_SEALED][name]:
        # Code such as `torch.func.functional_call` writes to `_parameters`, past every method of the module.
        if type(tensor := parameters.get(key)) is not Sealed or tensor.seal is not seal:
            raise refusal(f"{WRITE} ({key} of a {type(module).__name__} was replaced)")
        found[key] = tensor.plain
    return found


def operand(module: nn.Module, name: str) -> Any:
    """`[..., N, K]`, with no copy."""
    if not (is_sealed(module) or format_of(module)):
        data = getattr(module, name)
        return data.mT if is_transposed(module) else data
    found, format = tensors(module, name), vars(module).get(_FORMAT, "fp8_128x128")
    scale = found[f"{name}_scale_inv"]
    if format == "fp8_128x128":
        scale = scale.float()  # transformers' modules may hold them in BF16
    return sb.Quantized(found[name], scale, format, global_scale=found.get(f"{name}_global_scale"))


def inputs(module: nn.Module) -> dict[str, tuple[str | None, float | None]]:
    """The `input_format` and `input_scale` of each matrix that `store` put there."""
    return vars(module).get(_INPUTS, {})  # type: ignore[no-any-return]


def working(module: nn.Module, name: str) -> Any:
    """The tensor that a pass computes with."""
    tensor, copies = getattr(module, name), vars(module).get(MASTER)
    if copies is None or module._parameters.get(name) is None or tensor.dtype != torch.float32:
        return tensor
    return copies[name] if name in copies else tensor.to(torch.bfloat16)


def working_dtype(model: Any) -> Any:
    return torch.bfloat16 if model.dtype == torch.float32 else model.dtype


@contextlib.contextmanager
def rounded_once(model: nn.Module) -> Iterator[None]:
    """Surrounds passes without gradients, between which no weight changes."""
    masters = [] if is_sharded(model.modules()) else [x for x in model.modules() if MASTER in vars(x)]
    try:
        for module in masters:
            vars(module)[MASTER].update({name: working(module, name) for name in module._parameters})
        yield
    finally:
        for module in masters:
            vars(module).get(MASTER, {}).clear()


def matrix(module: nn.Module, name: str) -> Matrix:
    """A 16-bit one is as the module stores it."""
    weight = operand(module, name) if is_sealed(module) or format_of(module) else working(module, name)
    bias = getattr(module, bias_name(name), None)
    bias = bias if bias is None else working(module, bias_name(name))
    return Matrix(weight, bias, *inputs(module)[name]) if is_ours(module) else Matrix.of(weight, bias)


def named(name: str, quantized: sb.Quantized) -> dict[str, torch.Tensor]:
    parts = quantized.data, quantized.scale, quantized.global_scale
    return {name + end: tensor for end, tensor in zip(SUFFIXES, parts, strict=False) if tensor is not None}


def store(module: nn.Module, matrices: dict[str, Matrix], device: torch.device | None = None) -> None:
    """Puts these in the place of the module's 16-bit matrices. With a `device`, it copies them there."""
    for name, each in matrices.items():
        assert isinstance(each.weight, sb.Quantized)
        parameters = named(name, each.weight)
        if each.input_scale is not None:
            parameters[f"{name}_input_scale"] = parameters[name].new_tensor(each.input_scale, dtype=torch.float32)
        _put(module, {key: x.to(device, copy=True) if device else x for key, x in parameters.items()})
        setattr(module, _FORMAT, each.weight.format)
    setattr(module, _INPUTS, {name: (each.input_format, each.input_scale) for name, each in matrices.items()})


def note_input_scale(module: nn.Module, name: str) -> None:
    """Renews the host's copy."""
    if (scale := tensors(module, name).get(f"{name}_input_scale")) is not None and not scale.is_meta:
        setattr(module, _INPUTS, inputs(module) | {name: ("fp8_tensor", scale.item())})


def seal(module: nn.Module, name: str, plain: dict[str, torch.Tensor]) -> None:
    """Makes these the tensors of the quantized matrix `name`."""
    shared = object()
    _put(module, {key: Sealed(unsealed(tensor), shared) for key, tensor in plain.items()})
    vars(module).setdefault(_SEALED, {})[name] = tuple(plain)


def _put(module: nn.Module, parameters: dict[str, torch.Tensor]) -> None:
    module._parameters.update({key: nn.Parameter(x, requires_grad=False) for key, x in parameters.items()})


@torch.no_grad()
def quantize(module: nn.Module, format: str) -> None:
    store(module, {name: Matrix.of(sb.quantize(operand(module, name).contiguous(), format)) for name in names(module)})


def release(module: nn.Module, dtype: torch.dtype) -> None:
    """Undoes `seal` and `store`, but for the rounding."""
    if not format_of(module):
        return
    for name in names(module):
        plain = tensors(module, name)
        if not is_ours(module):
            _put(module, plain)
            continue
        values = _dequantized(operand(module, name), dtype)
        module._parameters[name] = nn.Parameter(values.mT.contiguous() if is_transposed(module) else values)
        for key in plain.keys() - {name}:
            del module._parameters[key]
    for mark in _FORMAT, _INPUTS, _SEALED:
        vars(module).pop(mark, None)


def _dequantized(weight: sb.Quantized, dtype: torch.dtype) -> Any:
    if weight.global_scale is None or weight.global_scale.ndim == 0:
        return weight.dequantize(out_dtype=dtype)
    experts = zip(weight.data, weight.scale, weight.global_scale, strict=True)  # `dequantize` takes one global scale
    each = (dataclasses.replace(weight, data=data, scale=scale, global_scale=own) for data, scale, own in experts)
    return torch.stack([expert.dequantize(out_dtype=dtype) for expert in each])
