"""Accounts for every tensor of a checkpoint and every weight of its model.

transformers only logs what it left out, draws missing weights at random, and casts a tensor to whatever type the module
declares. So the types are read from the files' headers, before that.
"""

import json
import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from samebits.hf import weights
from samebits.hf.support import refusal

# The options of `from_pretrained` that say where its files are.
SOURCE = "revision", "cache_dir", "token", "subfolder", "local_files_only", "proxies", "force_download"

_UNQUANTIZED = torch.bfloat16, torch.float16, torch.float32, torch.float64
_BUFFERS = re.compile(r"(position_ids|(attn|attention)\.(masked_)?bias)$")  # old checkpoints' indices and masks
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(.+)")
_PROJECTIONS = "gate_proj.weight", "up_proj.weight", "down_proj.weight"
_NAMED = 5


def read_headers(name: str, config: Any, options: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors, without their data, of the files that `from_pretrained` will read."""
    source = {key: options[key] for key in SOURCE if key in options}
    variant, safetensors = f".{options['variant']}" if options.get("variant") else "", options.get("use_safetensors")
    candidates = [getattr(config, "transformers_weights", None)]
    for stem, kind, excluded in ("model", "safetensors", safetensors is False), ("pytorch_model", "bin", safetensors):
        if not excluded:
            candidates += [f"{stem}{variant}.{kind}", f"{stem}.{kind}.index{variant}.json"]

    for candidate in filter(None, candidates):
        if path := cached_file(name, candidate, _raise_exceptions_for_missing_entries=False, **source):
            paths = [path]
            if candidate.endswith(".json"):
                paths = [str(cached_file(name, shard, **source)) for shard in _shards(path)]
            return {key: tensor for path in paths for key, tensor in _read(path, options).items()}
    return {}  # for `from_pretrained` to report


def _shards(index: str) -> list[str]:
    try:
        with open(index, encoding="utf-8") as file:
            return sorted(set(json.load(file)["weight_map"].values()))
    except (KeyError, ValueError) as error:
        raise ValueError(f"can't read the index {index!r} ({error}); download or copy it again") from error


def _read(path: str, options: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    try:
        return load_state_dict(path, map_location="meta", weights_only=options.get("weights_only", True))
    except (EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"can't read the weights in {path!r} ({error}); download or copy them again") from error


def check_tensors(tensors: Mapping[str, torch.Tensor], method: str | None) -> None:
    """`method` is the config's `quant_method`."""
    for name, tensor in tensors.items():
        if problem := _type_problem(name, tensor, tensors, method):
            raise refusal(f"a checkpoint in which {problem}")
    _check_experts(tensors)


def _type_problem(
    name: str, tensor: torch.Tensor, tensors: Mapping[str, torch.Tensor], method: str | None
) -> str | None:
    if method == "fp8" and name.endswith("_scale_inv"):
        return None  # it is checked with its matrix, and without one it is left over
    if method == "fp8" and (scale := tensors.get(f"{name}_scale_inv")) is not None:
        return weights.fp8_problem(name, tensor, scale)
    if method == "mxfp4" and name.endswith(("_blocks", "_scales")):
        return None if tensor.dtype == torch.uint8 else f"{name} is {tensor.dtype}; it must be torch.uint8"
    if tensor.dtype in _UNQUANTIZED or _BUFFERS.search(name):
        return None
    if method == "fp8":
        others = [other for other in tensors if other.startswith(f"{name}_")]
        return f"{name} is {tensor.dtype} and has no {name}_scale_inv" + "".join(f", but {x}" for x in others[:1])
    return f"{name} is {tensor.dtype}, and the config has no quantization_config for it"


def _check_experts(tensors: Mapping[str, torch.Tensor]) -> None:
    """transformers stacks a layer's experts in the order in which it finds them, whatever their numbers."""
    layers: dict[str, dict[tuple[int, str], torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _EXPERT.fullmatch(name):
            layers[match[1]][int(match[2]), match[3]] = tensor
    for layer, found in layers.items():
        parts = {part for _, part in found}
        if not parts.isdisjoint(_PROJECTIONS):
            parts.update(_PROJECTIONS)
        for part in sorted(parts):
            like = part.replace("up_proj", "gate_proj") if part in _PROJECTIONS else part  # they are joined
            for expert in range(max(found)[0] + 1):
                name, tensor = f"{layer}.{expert}.{part}", found.get((expert, part))  # type: ignore[assignment]
                if tensor is None:
                    raise refusal(f"a checkpoint that lacks {name}")
                if tensor.shape != (first := found[0, like]).shape:
                    shapes = f"{list(tensor.shape)}, and {layer}.0.{like} has {list(first.shape)}"
                    raise refusal(f"a checkpoint in which {name} has shape {shapes}")


def check_loaded(model: Any, report: Mapping[str, Any], shapes: Mapping[str, Any], may_resize: bool) -> None:
    """`report` is that of `from_pretrained`, and `shapes` are those that the parameters must have."""
    missing = {name for name in report["missing_keys"] if not _drop_unused_scale(model, name, report["missing_keys"])}
    mismatched = [] if may_resize else list(report["mismatched_keys"])
    mismatched += [
        (name, x.shape, shapes[name]) for name, x in model.named_parameters() if x.shape != shapes.get(name, x.shape)
    ]
    problems = [
        f"{verb} {_listed(names)}"
        for verb, names in (
            ("lacks", missing),
            (f"has tensors that a {type(model).__name__} would not use:", report["unexpected_keys"]),
            ("has", [f"{name} of shape {list(got)} in place of {list(wanted)}" for name, got, wanted in mismatched]),
        )
        if names
    ]
    if problems:
        advice = ""
        if any(name.endswith("_scale_inv") for name in missing):
            advice = "; its config must list a 16-bit weight's module in modules_to_not_convert"
        raise refusal(f"a checkpoint that {', and that '.join(problems)}{advice}")


def _drop_unused_scale(model: Any, name: str, missing: set[str]) -> bool:
    """An FP8 module needs no scales for a weight that came in 16 bits and stayed so."""
    matrix = name.removesuffix("_scale_inv")
    if matrix in missing or model.get_parameter(matrix).itemsize == 1:
        return False
    module, _, key = name.rpartition(".")
    setattr(model.get_submodule(module), key, None)
    return True


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
