"""Keeps quantized weights with their scales through `nn.Module`'s own methods: moving, loading, saving and copying."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import samebits as sb
from samebits.hf import weights
from samebits.hf.sealed import CAST, WRITE, unsealed
from samebits.hf.support import refusal

_UNQUANTIZED = torch.bfloat16, torch.float16, torch.float32


def holds_sealed(module: nn.Module) -> bool:
    return any(map(weights.is_sealed, module.modules()))


class Custodian(nn.Module):
    """Of the quantized weights in and below a module. The outermost one checks a call for all, before any change."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda`, `half`, `type` and the like all come here."""
        below = self.modules() if recurse else [self]
        held = [tensor for module in below for matrix in _matrices(module).values() for tensor in matrix.values()]
        for dtype, device in {(tensor.dtype, tensor.device) for tensor in held}:
            if fn(torch.empty(0, dtype=dtype, device=device)).dtype != dtype:
                raise refusal(CAST)
        del held  # or both devices would hold the whole model until the end

        moved = {name: {key: fn(x) for key, x in matrix.items()} for name, matrix in _matrices(self).items()}
        self._parameters.update(dict.fromkeys(weights.sealed_keys(self)))  # PyTorch skips a parameter that is None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, matrix in moved.items():
                weights.seal(self, name, matrix)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigning to an attribute comes here too."""
        if name in weights.sealed_keys(self) and param is not self._parameters.get(name):
            raise refusal(WRITE)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name in weights.sealed_keys(self):
            raise refusal(WRITE)
        super().__delattr__(name)

    def __getstate__(self) -> Any:
        """FP8 travels as bytes, since `pickle` can't load PyTorch's FP8 tensors."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        packed = {
            key: (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, tensor.dtype)
            for matrix in _matrices(self).values()
            for key, tensor in matrix.items()
        }
        return state | {"_parameters": self._parameters | packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        packed = state["_parameters"]
        for name, keys in weights.sealed_matrices(self).items():
            weights.seal(self, name, {key: packed[key][0].view(packed[key][1]) for key in keys})

    def _save_to_state_dict(self, *args: Any) -> None:
        _matrices(self)
        super()._save_to_state_dict(*args)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Quantizes 16-bit weights. PyTorch reports a bad entry only after it has loaded the others."""
        if holds_sealed(self) and (problems := _problems(self, state_dict, strict)):
            raise RuntimeError(f"Error(s) in loading state_dict for {type(self).__name__}: {'; '.join(problems)}")
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        matrices, sealed = _matrices(self), {key: self._parameters[key] for key in weights.sealed_keys(self)}
        rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in sealed}
        self._parameters.update(dict.fromkeys(sealed))
        try:
            super()._load_from_state_dict(
                rest if sealed else state, prefix, metadata, strict, missing, unexpected, errors
            )
        finally:
            self._parameters.update(sealed)

        for name, matrix in matrices.items():
            if problem := _matrix_problem(self, name, state, prefix):
                errors.append(problem)
            elif prefix + name in state:
                _load_matrix(self, name, state, prefix, metadata.get("assign_to_params_buffers", False))
            else:
                missing += [prefix + key for key in matrix]


def _matrices(module: nn.Module) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors of each of its sealed matrices. Raises if one was replaced."""
    return {name: weights.tensors(module, name) for name in weights.names(module)} if weights.is_sealed(module) else {}


def _problems(root: nn.Module, state: Mapping[str, Any], strict: bool) -> list[str]:
    expected, problems = root.state_dict(), []
    unexpected, missing = [key for key in state if key not in expected], []
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, matrix in _matrices(module).items():
            if problem := _matrix_problem(module, name, state, prefix):
                problems.append(problem)
            if prefix + name not in state:
                missing.append(prefix + name)
            for key in matrix:
                del expected[prefix + key]
    for key, tensor in expected.items():
        if key not in state:
            missing.append(key)
        elif problem := _tensor_problem(key, state[key], tensor.shape, tensor.dtype):
            problems.append(problem)
    for kind, keys in ("Missing", missing), ("Unexpected", unexpected):
        if strict and keys:
            problems.append(f"{kind} key(s) in state_dict: {', '.join(keys)}")
    return problems


def _tensor_problem(key: str, given: Any, shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    """Only the unquantized types stand for each other."""
    if not isinstance(given, torch.Tensor) or given.is_meta:
        return f"{key} is not a tensor with data"
    if given.shape != shape:
        return f"{key} has shape {list(given.shape)}, and must have {list(shape)}"
    if given.dtype != dtype and not (given.dtype in _UNQUANTIZED and dtype in _UNQUANTIZED):
        return f"{key} is {given.dtype}, and must be {dtype}"
    return None


def _matrix_problem(module: nn.Module, name: str, state: Mapping[str, Any], prefix: str) -> str | None:
    """A matrix comes as values alone, as elements with all of their scales, or not at all."""
    matrix, key = weights.tensors(module, name), prefix + name
    scales = [key + end for end in weights.SUFFIXES[1:] if key + end in state]
    if key not in state:
        return f"{scales[0]} comes without {key}" if scales else None
    if getattr(state[key], "dtype", None) in _UNQUANTIZED:
        *groups, n, k = weights.operand(module, name).shape
        shape = (*groups, k, n) if weights.is_transposed(module) else (*groups, n, k)
        if scales:
            return f"{key} is {state[key].dtype}, and so must come without {scales[0]}"
        return _tensor_problem(key, state[key], shape, torch.bfloat16)
    for each, tensor in matrix.items():
        if prefix + each not in state:
            return f"{key} is quantized, and comes without {prefix + each}"
        if problem := _tensor_problem(prefix + each, state[prefix + each], tensor.shape, tensor.dtype):
            return f"{problem} in {weights.format_of(module)}"
    if (scale := state.get(f"{key}_input_scale")) is not None and not 0 < unsealed(scale).item() < math.inf:
        return f"{key}_input_scale must be positive and finite"
    return None


@torch.no_grad()
def _load_matrix(module: nn.Module, name: str, state: Mapping[str, Any], prefix: str, assign: bool) -> None:
    old, given = weights.tensors(module, name), state[prefix + name]
    device = given.device if assign else old[name].device
    if given.dtype in _UNQUANTIZED:
        values = (given.mT if weights.is_transposed(module) else given).detach().to(device).contiguous()
        made = weights.named(name, sb.quantize(values, str(weights.format_of(module))))
        # A static input scale stays, and experts that each have a global scale all get the same.
        new = {key: made.get(key, x).to(device).expand(x.shape).contiguous() for key, x in old.items()}
    else:  # a copy, or whoever holds `state` could write past the seal
        new = {key: unsealed(state[prefix + key]).to(device, copy=True) for key in old}
    if not assign:  # in place where that rounds nothing, so that a CUDA graph sees the new weights
        new = {key: old[key].copy_(x) if x.dtype == old[key].dtype else x for key, x in new.items()}
    weights.seal(module, name, new)
    weights.note_input_scale(module, name)


class Unsaveable(HfQuantizer):
    """`PreTrainedModel.save_pretrained` asks a model's quantizer before it writes, by whatever route it is called."""

    def __init__(self) -> None:
        config: Any = QuantizationConfigMixin
        super().__init__(config(quant_method="samebits"))

    def is_serializable(self) -> NoReturn:
        raise refusal(
            "saving after quantize= or from a quantized checkpoint other than block-scaled FP8, since no loader would "
            "apply the scales; call samebits.hf.unpatch(model) first"
        )

    @property
    def is_trainable(self) -> bool:
        return False
