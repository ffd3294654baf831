"""Reads the settings that families share from a transformers config, or from any object with its attributes."""

import math
from typing import Any

import samebits as sb

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_python": "geglu",
    "gelu_pytorch_tanh": "geglu_tanh",
    "gelu_new": "geglu_tanh",
    "relu": "relu",
}


def gated_activation(name: str) -> str:
    """The kind for an MLP whose gates go through transformers' activation of this name."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation is {name!r}; it must be SiLU, GELU or ReLU")
    return _ACTIVATIONS[name]


def head_dim_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def window_of(config: Any, layer: int) -> int | None:
    """That layer's sliding window, by the config's `layer_types`."""
    if (kind := config.layer_types[layer]) not in ("full_attention", "sliding_attention"):
        raise ValueError(f"layer {layer} is of type {kind!r}; it must be 'full_attention' or 'sliding_attention'")
    size: int | None = config.sliding_window
    return size if kind == "sliding_attention" else None


def rotary_of(config: Any, layer: int | None = None, *, partial: bool = False, interleaved: bool = False) -> sb.Rotary:
    """The config's RoPE. A scaling that `sb.rope` lacks, such as "dynamic", keeps its name, and `sb.rope` refuses it.

    Args:
        layer: For a family whose `rope_parameters` have an entry for each type of layer.
        partial: Whether the family heeds `partial_rotary_factor`.
    """
    given = config.rope_parameters
    if layer is not None:
        given = given.get(config.layer_types[layer], given)
    dim = int(head_dim_of(config) * (given.get("partial_rotary_factor", 1.0) if partial else 1))
    scaling = given.get("rope_type", "default")
    fields: dict[str, Any] = {} if scaling == "default" else {"scaling": scaling, "factor": given.get("factor")}
    if scaling in ("llama3", "yarn"):
        fields["original_length"] = given["original_max_position_embeddings"]
    if scaling == "llama3":
        fields |= {"slow_turns": given["low_freq_factor"], "fast_turns": given["high_freq_factor"]}
    if scaling == "yarn":
        factor = fields["factor"] or config.max_position_embeddings / fields["original_length"]
        fields |= {
            "factor": factor,
            "slow_turns": given.get("beta_slow") or 1.0,
            "fast_turns": given.get("beta_fast") or 32.0,
            "truncate": config.rope_parameters.get("truncate", True),
            "attention_factor": _yarn_magnitude(given, factor),
        }
    return sb.Rotary(dim, float(given["rope_theta"]), interleaved=interleaved, **fields)


def _yarn_magnitude(given: dict[str, Any], factor: float) -> Any:
    if given.get("attention_factor") is None and given.get("mscale") and given.get("mscale_all_dim"):
        growth = 0.1 * math.log(factor)
        return (1 + given["mscale"] * growth) / (1 + given["mscale_all_dim"] * growth)
    return given.get("attention_factor")


def require_unset(config: Any, *names: str) -> None:
    for name in names:
        if value := getattr(config, name, None):
            raise ValueError(f"its config has {name}={value!r}, which samebits.nn does not compute")
