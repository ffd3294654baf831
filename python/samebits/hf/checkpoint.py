"""Accounts for every tensor of a checkpoint and every weight of its model.

transformers only logs what it left out, draws missing weights at random, and casts a tensor to whatever type the module
declares. So the types are read from the files, before that.
"""

import json
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from samebits.hf.support import quantization_settings, refusal

# The options of `from_pretrained` that say where its files are.
SOURCE = "revision", "cache_dir", "token", "subfolder", "local_files_only", "proxies", "force_download"

_NAMED = 5


def read_settings(name: str, config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config`, which ModelOpt may have left to a file of its own."""
    if settings := quantization_settings(config) or quantization_settings(config.get_text_config()):
        return settings
    source = {key: options[key] for key in SOURCE if key in options}
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if not (path := cached_file(name, "hf_quant_config.json", **source, **lenient)):
        return {}
    try:
        with open(path, encoding="utf-8") as file:
            return {**json.load(file), "quant_method": "modelopt"}
    except (TypeError, ValueError) as error:
        raise ValueError(f"can't read {path!r} ({error}); download or copy it again") from error


def read_tensors(name: str, config: Any, options: Mapping[str, Any], device: str) -> dict[str, torch.Tensor]:
    """Those of the files that `from_pretrained` will read. On the "meta" device, only the headers are read."""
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
            return {key: tensor for path in paths for key, tensor in _read(path, options, device).items()}
    return {}  # for `from_pretrained` to report


def _shards(index: str) -> list[str]:
    try:
        with open(index, encoding="utf-8") as file:
            return sorted(set(json.load(file)["weight_map"].values()))
    except (KeyError, ValueError) as error:
        raise ValueError(f"can't read the index {index!r} ({error}); download or copy it again") from error


def _read(path: str, options: Mapping[str, Any], device: str) -> dict[str, torch.Tensor]:
    try:
        return load_state_dict(path, map_location=device, weights_only=options.get("weights_only", True))
    except (EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"can't read the weights in {path!r} ({error}); download or copy them again") from error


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
