"""Turns a published checkpoint's tensors into matrices, and changes no element. See docs/checkpoints.md."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import samebits as sb
from samebits.nn.schemes import BLOCK_FP8, MXFP4, Quantization, Scheme, unsupported
from samebits.nn.weights import Matrix, bias_name
from samebits.ops.quantize import quantized_results

_UNQUANTIZED = torch.bfloat16, torch.float16, torch.float32, torch.float64
_BUFFERS = re.compile(r"(position_ids|(attn|attention)\.(masked_)?bias)$")  # old checkpoints' indices and masks
CACHE_SCALE = re.compile(r"\.self_attn\.(k_proj\.k|v_proj\.v|k|v)_scale$")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_STACKED = re.compile(r"(.+\.experts\.(?:gate_up_proj|down_proj))(.*)")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_RENAMINGS = (".block_sparse_moe.", ".mlp."), ("model.language_model.", "model.")  # a checkpoint's, and the model's


class IncompleteError(ValueError):
    """A matrix lacks one of its tensors, which may be yet to come."""


def read(quantization: Quantization, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Any]]:
    """The entries of the state dict that `Tensors` and `Model` take, from a checkpoint's tensors in any order.

    It holds all of them, which costs no memory if they are mapped from files, and joins one matrix at a time.
    """
    matrices, rest = split(quantization, dict(tensors))
    for name, stored in matrices.items():
        module, _, key = name.rpartition(".")
        yield name, stored.matrix()._replace(bias=rest.pop(f"{module}.{bias_name(key)}", None))
    yield from rest.items()


@dataclass
class _Module:
    """The tensors of a linear layer, or of one projection of experts. Their keys are those of a linear layer's."""

    path: str
    is_stacked: bool
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    scheme: Scheme | None = None

    def name(self, key: str) -> str:
        """As the checkpoint has it."""
        return self.path + key.removeprefix("weight") if self.is_stacked else f"{self.path}.{key}".lstrip(".")

    def key(self, choices: Sequence[str]) -> str:
        if (found := next((key for key in choices if key in self.tensors), None)) is None:
            raise IncompleteError(*unsupported(f"that lacks {self.name(choices[0])}").args)
        return found

    def get(self, choices: Sequence[str]) -> torch.Tensor:
        return self.tensors[self.key(choices)]

    @property
    def elements(self) -> str:
        return self.key([self.scheme.elements if self.scheme else "weight"])


@dataclass(frozen=True)
class Stored:
    """A matrix whose tensors have been checked, but not read. Each of `experts` has the modules whose rows it joins."""

    scheme: Scheme | None
    experts: Sequence[Sequence[_Module]]
    stacks: bool = False

    def matrix(self) -> Matrix:
        """Without its bias."""
        first, scheme = self.experts[0][0], self.scheme
        if scheme is None:
            return Matrix(_joined([[module.tensors["weight"] for module in each] for each in self.experts]))
        weight, scale = self._stacked(scheme) if self.stacks else _weight(first, scheme), None
        if scheme.inputs == "fp8_tensor":  # `sb.moe` takes one for all experts, and the largest clips no more than any
            scale = max(_positive(module, scheme.input_scale) for each in self.experts for module in each)
        return Matrix(weight, None, scheme.inputs, scale)

    def _stacked(self, scheme: Scheme) -> sb.Quantized:
        weights: list[list[Any]] = [[_weight(module, scheme) for module in each] for each in self.experts]
        rows, columns = weights[0][0].shape
        format, global_scale = _stacked_format(scheme.weights, rows if len(weights[0]) == 2 else columns), None
        scales = [[weight.scale for weight in each] for each in weights]
        if format != scheme.weights:
            repeats, across = (rows, 1) if format == "fp8_row" else (128, math.ceil(columns / 128))
            scales = [[x.reshape(-1, across).repeat_interleave(repeats, 0)[:rows] for x in each] for each in scales]
        if format == "nvfp4":
            for each in self.experts:
                if len({_positive(module, scheme.global_scale) for module in each}) > 1:
                    names = " and ".join(module.name(scheme.global_scale[0]) for module in each)
                    raise unsupported(f"in which {names} differ: joining them would round their blocks' scales")
            global_scale = torch.stack([each[0].global_scale for each in weights])
        data = _joined([[weight.data for weight in each] for each in weights])
        return sb.Quantized(data, _joined(scales), format, global_scale=global_scale)


def _joined(tensors: list[list[torch.Tensor]]) -> torch.Tensor:
    rows = torch.cat([x for each in tensors for x in each])
    return rows.view(len(tensors), -1, *rows.shape[1:])


def _stacked_format(format: str, width: int) -> str:
    """Gates and up values have scales of their own, so a scale is repeated for each row where one would span both."""
    if format == "fp8_128x128" and width % 128:
        return "fp8_1x128"
    return "fp8_row" if format == "fp8_tensor" else format


def split(
    quantization: Quantization, tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Stored], dict[str, torch.Tensor]]:
    """The matrices that are quantized or have a tensor for each expert, and all other tensors, by the model's names.

    It looks at types and shapes alone. The scales of a KV cache are in neither result, since ours has 16 bits.
    """
    modules, rest = dict[str, _Module](), {}
    for name, tensor in tensors.items():
        if name.endswith((".bias", "_proj_bias")):
            rest[name] = tensor
        elif not (quantization.has_cache_scales and CACHE_SCALE.search(name)):
            stacked = _STACKED.fullmatch(name)
            path, key = (stacked[1], f"weight{stacked[2]}") if stacked else name.rpartition(".")[::2]
            modules.setdefault(path, _Module(path, bool(stacked))).tensors[key] = tensor

    matrices, layers = dict[str, Stored](), defaultdict[str, list[re.Match[str]]](list)
    for path, module in modules.items():
        module.scheme = _checked_scheme(quantization, module)
        if expert := _EXPERT.fullmatch(path):
            layers[expert[1]].append(expert)
        elif module.scheme:
            matrices[module.name("weight")] = Stored(module.scheme, [[module]])
        else:
            rest |= {module.name(key): tensor for key, tensor in module.tensors.items()}
    for layer, found in layers.items():
        for name, stored in _experts(layer, found, modules).items():
            if name in modules:
                raise unsupported(f"that has both {name} and {found[0][0]}")
            matrices[name] = stored
    for name, tensor in rest.items():
        _check_unquantized(name, tensor)
    return _renamed(matrices), _renamed(rest)


def _renamed(entries: dict[str, Any]) -> dict[str, Any]:
    names: dict[str, str] = {}
    for name in entries:
        if (other := names.setdefault(model_name(name), name)) != name:
            raise unsupported(f"that has both {other} and {name}")
    return {ours: entries[theirs] for ours, theirs in names.items()}


def model_name(name: str) -> str:
    """From a checkpoint's name for a tensor or a module."""
    for theirs, ours in _RENAMINGS:
        name = name.replace(theirs, ours, 1)
    return name


def _check_unquantized(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in _UNQUANTIZED and not _BUFFERS.search(name):
        raise unsupported(f"in which {name} is {tensor.dtype}, and the config has no quantization_config for it")


def _checked_scheme(quantization: Quantization, module: _Module) -> Scheme | None:
    """A module that has no scales is in 16 bits, whatever the config says: lists of exemptions are often incomplete."""
    is_plain = all(x.dtype in _UNQUANTIZED for x in module.tensors.values())
    if is_plain and not any(key.startswith(("weight_", "input_", "activation_")) for key in module.tensors):
        return None
    scheme = quantization.scheme_of(module.path) or quantization.scheme_of(model_name(module.path))
    if scheme is None:
        return None
    if module.is_stacked and scheme not in (BLOCK_FP8, MXFP4):
        raise unsupported(f"in which {module.path} holds all experts in {scheme.weights}: each must have its own")

    roles = filter(None, ([scheme.elements], scheme.scale, scheme.global_scale, scheme.input_scale))
    elements, scale, *numbers = keys = [module.key(choices) for choices in roles]
    _check_no_others(module, keys)
    data, format = module.tensors[elements], scheme.weights
    dtype, axes = torch.uint8 if format.endswith("fp4") else torch.float8_e4m3fn, 2 + module.is_stacked
    if data.dtype != dtype:
        raise unsupported(f"in which {module.name(elements)} has scales and is {data.dtype}; it must be {dtype}")
    is_blocked = format == "mxfp4"  # each block of 16 bytes has an axis
    if data.ndim != axes + is_blocked or (is_blocked and data.shape[-1] != 16):
        raise unsupported(f"in which {module.name(elements)} has shape {list(data.shape)}, which is not a matrix's")
    scale_type = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8}.get(format)
    _check_scale(module, scale, scale_type, _scale_shape(format, data.shape))
    for key in numbers:
        _check_scale(module, key, None, [])
    return scheme


def _check_no_others(module: _Module, keys: Sequence[str]) -> None:
    if others := sorted(module.tensors.keys() - set(keys)):
        raise unsupported(f"that has a tensor which its scheme would not use: {module.name(others[0])}")


def _scale_shape(format: str, data: Sequence[int]) -> list[int]:
    if format in ("fp8_tensor", "mxfp4"):
        return [] if format == "fp8_tensor" else list(data[:-1])
    *experts, rows, columns = data
    across = 1 if format == "fp8_row" else math.ceil(columns / (8 if format == "nvfp4" else 128))  # 8 pairs of FP4
    return [*experts, math.ceil(rows / 128) if format == "fp8_128x128" else rows, across]


def _check_scale(module: _Module, key: str, dtype: torch.dtype | None, shape: list[int]) -> None:
    """The tools differ in the axes of size 1 that they write."""
    scale = module.tensors[key]
    has_shape = [size for size in scale.shape if size != 1] == [size for size in shape if size != 1]
    if not has_shape or not (scale.dtype == dtype if dtype else scale.is_floating_point()):
        found = f"{module.name(key)} is {scale.dtype} of shape {list(scale.shape)}"
        raise unsupported(f"in which {found}; it must be {dtype or 'floats'} of shape {shape}")


def _experts(layer: str, found: list[re.Match[str]], modules: Mapping[str, _Module]) -> dict[str, Stored]:
    """transformers would stack them in the order in which it finds them, whatever their numbers."""
    projections = next(each for each in _PROJECTIONS if found[0][3] in each)
    scheme, experts = modules[found[0][0]].scheme, []
    for number in range(max(int(each[2]) for each in found) + 1):
        paths = [f"{layer}.{number}.{name}" for name in projections]
        experts.append([modules.get(path) or _Module(path, False, scheme=scheme) for path in paths])
        for module, like in zip(experts[-1], (experts[0][0], experts[0][0], experts[0][2]), strict=True):
            name, data = module.name(module.elements), module.tensors[module.elements]
            if module.scheme is None:
                _check_unquantized(name, data)
                _check_no_others(module, ["weight"])
            if module.scheme != scheme:
                raise unsupported(f"in which {module.path} and {found[0][0]} differ in their schemes")
            if data.shape != (shape := like.tensors[like.elements].shape):
                first = like.name(like.elements)
                raise unsupported(f"in which {name} has shape {list(data.shape)}, and {first} has {list(shape)}")
    if others := sorted({each[0] for each in found} - {module.path for each in experts for module in each}):
        raise unsupported(f"that has {others[0]} beside {found[0][0]}")
    return {
        f"{layer}.gate_up_proj": Stored(scheme, [each[:2] for each in experts], stacks=True),
        f"{layer}.down_proj": Stored(scheme, [each[2:] for each in experts], stacks=True),
    }


def _weight(module: _Module, scheme: Scheme) -> sb.Quantized:
    data, format, global_scale = module.tensors[scheme.elements], scheme.weights, None
    scale = module.get(scheme.scale).reshape(_scale_shape(format, data.shape))
    if format == "nvfp4":
        number = _positive(module, scheme.global_scale)
        global_scale = data.new_tensor(1 / number if scheme.divides else number, dtype=torch.float32)
    data = data.flatten(-2) if format == "mxfp4" else data
    return sb.Quantized(data, scale if format.endswith("fp4") else scale.float(), format, global_scale=global_scale)


def _positive(module: _Module, choices: Sequence[str]) -> float:
    if not 0 < (number := module.get(choices).float().item()) < math.inf:
        raise unsupported(f"in which {module.name(module.key(choices))} is {number}; it must be positive and finite")
    return number


def placeholder(quantization: Quantization, name: str, shape: Sequence[int]) -> Matrix | None:
    """From the config alone, the model's matrix `name` on the meta device, or `None` if it is in 16 bits."""
    module, _, key = name.rpartition(".")
    names = [module] if key == "weight" else [f"{module}.0.{each[0]}" for each in _PROJECTIONS]
    for theirs, ours in _RENAMINGS:
        names += [each.replace(ours, theirs, 1) for each in names]
    if (scheme := quantization.scheme_of(*names)) is None:
        return None
    width = shape[-1] if key == "down_proj" else shape[-2] // 2
    format = scheme.weights if key == "weight" else _stacked_format(scheme.weights, width)
    data, scale, global_scale = (
        torch.empty(tuple(spec.shape), dtype=getattr(torch, str(spec.dtype)), device="meta") if spec else None
        for spec in quantized_results(shape, format, -1, "float8_e4m3fn")
    )
    if global_scale is not None:
        global_scale = global_scale.new_empty(tuple(shape[:-2]))  # each expert has its own, which takes another kernel
    weight = sb.Quantized(data, scale, format, global_scale=global_scale)
    return Matrix(weight, None, scheme.inputs, 1.0 if scheme.inputs == "fp8_tensor" else None)
