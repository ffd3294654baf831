"""Where the plugin reaches into vLLM. A hook that has gone is an error, since vLLM's own arithmetic would run."""

import importlib
import sys
from typing import Any

import vllm


def refusal(what: str) -> ValueError:
    return ValueError(f"samebits can't keep its promise with {what}. To run vLLM without samebits, unset SAMEBITS_VLLM")


def changed(what: str) -> ValueError:
    return refusal(f"vLLM {vllm.__version__}, in which {what}; upgrade samebits")


def hook(owner: Any, name: str) -> Any:
    """An attribute of an object, or of the module of this name."""
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError) as error:
        where = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        raise changed(f"{where} has no {name}") from error


def replace(module: str, name: str, ours: Any) -> None:
    """Also in every module of vLLM that has imported it by name."""
    theirs = hook(module, name)
    for path, each in list(sys.modules.items()):
        if path.startswith("vllm.") and vars(each).get(name) is theirs:
            setattr(each, name, ours)
