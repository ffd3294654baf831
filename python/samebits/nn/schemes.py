"""What a published checkpoint's config says about its quantized modules. See docs/checkpoints.md."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

Settings = Mapping[str, Any]


def unsupported(what: str) -> ValueError:
    return ValueError(f"samebits does not support a checkpoint {what}")


@dataclass(frozen=True)
class Scheme:
    """How a module is quantized, and the names of its tensors. A tuple holds the names that one tensor may have.

    Attributes:
        weights: A format of `sb.Quantized`.
        inputs: The `input_format` of its `Matrix`.
        input_scale: Empty unless the activations have a static scale, which only "fp8_tensor" uses.
        divides: Whether the global scale divides the values, where it otherwise multiplies them.
    """

    weights: str
    inputs: str | None
    _: KW_ONLY
    elements: str = "weight"
    scale: tuple[str, ...] = ("weight_scale",)
    global_scale: tuple[str, ...] = ()
    input_scale: tuple[str, ...] = ()
    divides: bool = False


BLOCK_FP8 = Scheme("fp8_128x128", "fp8_1x128", scale=("weight_scale_inv",))
MXFP4 = Scheme("mxfp4", None, elements="weight_blocks", scale=("weight_scales",))


@dataclass(frozen=True)
class Quantization:
    """Which scheme each module has.

    Attributes:
        targets: The first that accepts a module's name gives its scheme, which is `None` if it is exempt.
        has_cache_scales: Whether attention layers may come with the scales of a quantized KV cache.
    """

    targets: tuple[tuple[Callable[[str], object], Scheme | None], ...] = ()
    has_cache_scales: bool = False

    @classmethod
    def of(cls, settings: Settings | None) -> "Quantization":
        """From a config's `quantization_config`, or the contents of ModelOpt's `hf_quant_config.json`."""
        if not settings:
            return cls()
        try:
            if (method := method_of(settings)) not in _READERS:
                raise unsupported(f"that is quantized with {method}: only {', '.join(_READERS)}")
            return _READERS[method](settings)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise unsupported(f"whose quantization_config is malformed ({error!r})") from error

    def scheme_of(self, *names: str) -> Scheme | None:
        """Of the linear layer, or one expert's projection, that goes by these names."""
        return next((scheme for accepts, scheme in self.targets if any(map(accepts, names))), None)


def method_of(settings: Settings) -> str:
    """Some of ModelOpt's files name only their producer."""
    method = settings.get("quant_method") or (settings.get("producer") or {}).get("name")
    return str(getattr(method, "value", method))


def _everything(name: str) -> bool:
    return True


def _fp8(settings: Settings) -> Quantization:
    """transformers' method, which is also DeepSeek's and AutoFP8's."""
    blocks, activations = settings.get("weight_block_size"), settings.get("activation_scheme", "dynamic").lower()
    if blocks and list(blocks) != [128, 128]:
        raise unsupported(f"with a weight_block_size of {blocks}: only 128 x 128")
    if activations not in ("dynamic", "static"):
        raise unsupported(f"with the activation_scheme {activations!r}: only dynamic and static")
    scheme = BLOCK_FP8 if blocks else Scheme("fp8_tensor", "fp8_row", scale=("weight_scale", "weight_scale_inv"))
    if activations == "static":
        scheme = replace(scheme, inputs="fp8_tensor", input_scale=("input_scale", "activation_scale"))
    exempt = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ["lm_head"]
    pattern = re.compile("|".join(rf"(?:{each})(?:(?<=\.)|\.|$)|.*{re.escape(each)}$" for each in exempt))
    return Quantization(((pattern.match, None), (_everything, scheme)), bool(settings.get("kv_cache_scheme")))


def _mxfp4(settings: Settings) -> Quantization:
    """gpt-oss's, whose experts alone are quantized."""
    return Quantization(((re.compile(r"\.experts\b").search, MXFP4),))


# By the type, bits, strategy and block of compressed-tensors' quantization arguments.
_WEIGHTS = {
    ("float", 8, "tensor", None): "fp8_tensor",
    ("float", 8, "channel", None): "fp8_row",
    ("float", 8, "group", 128): "fp8_1x128",
    ("float", 8, "block", (128, 128)): "fp8_128x128",
    ("float", 4, "tensor_group", 16): "nvfp4",
}
# By the same, and whether the scales are dynamic. One that is measured over a tensor would tie its tokens together.
_FP8_INPUTS = {
    ("float", 8, "tensor", None, False): "fp8_tensor",
    ("float", 8, "tensor", None, True): "fp8_row",
    ("float", 8, "token", None, True): "fp8_row",
    ("float", 8, "group", 128, True): "fp8_1x128",
}
_NVFP4_INPUTS = {("float", 4, "tensor_group", 16, "local"): None}
_PACKINGS = "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision"


def _compressed_tensors(settings: Settings) -> Quantization:
    for key in "transform_config", "sparsity_config", "moe_sparsity_config":
        if settings.get(key) and settings[key].get("format") != "dense":
            raise unsupported(f"with a {key}")
    schemes: dict[str, Scheme] = {}
    for name, group in (settings.get("config_groups") or {}).items():
        schemes |= dict.fromkeys(group["targets"], _group_scheme(name, group))
        if (packing := group.get("format") or settings.get("format")) not in _PACKINGS:
            raise unsupported(f"whose {name} has the format {packing!r}: only {', '.join(_PACKINGS)}")
    # A module's name comes before a regex, and that before its class. A config may list every expert by name.
    patterns = sorted(each for each in schemes if each.startswith("re:")) + ["Linear"] * ("Linear" in schemes)
    named = {each: scheme for each, scheme in schemes.items() if each not in patterns}
    targets = [(_names_or_regexes([x for x in named if named[x] == scheme]), scheme) for scheme in set(named.values())]
    targets += [(_names_or_regexes([each]), schemes[each]) for each in patterns]
    exempt = _names_or_regexes(settings.get("ignore") or [])
    return Quantization(((exempt, None), *targets), bool(settings.get("kv_cache_scheme")))


def _group_scheme(name: str, group: Settings) -> Scheme:
    def look_up(key: str, formats: Mapping[Any, Any]) -> Any:
        given = group.get(key) or {}
        size = given.get("group_size")
        block = tuple(given.get("block_structure") or ()) or (None if size == -1 else size)
        kind = given.get("type"), given.get("num_bits"), given.get("strategy"), block
        found = kind if key == "weights" else (*kind, given.get("dynamic", False))
        if found not in formats or not given.get("symmetric", True):
            shown = {field: value for field, value in given.items() if value is not None and "observer" not in field}
            raise unsupported(f"whose {name} has the {key} {shown or None}")
        return formats[found]

    if group.get("output_activations"):
        raise unsupported(f"whose {name} has output_activations")
    weights, has_inputs = look_up("weights", _WEIGHTS), bool(group.get("input_activations"))
    inputs = look_up("input_activations", _NVFP4_INPUTS if weights == "nvfp4" else _FP8_INPUTS) if has_inputs else None
    if weights != "nvfp4":
        return Scheme(weights, inputs, input_scale=("input_scale",) if inputs == "fp8_tensor" else ())
    return Scheme(
        weights,
        inputs,
        elements="weight_packed",
        global_scale=("weight_global_scale",),
        input_scale=("input_global_scale",) if has_inputs else (),
        divides=True,
    )


def _names_or_regexes(targets: list[str]) -> Callable[[str], bool]:
    if "Linear" in targets:
        return _everything
    names, regexes = set(targets), [re.compile(each[3:]) for each in targets if each.startswith("re:")]
    return lambda name: name in names or any(regex.match(name) for regex in regexes)


_ALGORITHMS = {
    "FP8": Scheme("fp8_tensor", "fp8_tensor", input_scale=("input_scale",)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_row", "fp8_row"),
    "FP8_PB_WO": Scheme("fp8_128x128", None),
    "NVFP4": Scheme("nvfp4", None, global_scale=("weight_scale_2",), input_scale=("input_scale",)),
    "W4A16_NVFP4": Scheme("nvfp4", None, global_scale=("weight_scale_2",)),
}


def _modelopt(settings: Settings) -> Quantization:
    settings = settings.get("quantization", settings)
    targets: list[tuple[Callable[[str], bool], Scheme | None]]
    targets = [(_wildcards(settings.get("exclude_modules") or settings.get("ignore") or []), None)]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers: dict[Scheme, list[str]] = {}
        for name, layer in settings["quantized_layers"].items():
            layers.setdefault(_algorithm(layer, f" in {name}"), []).append(name)
        targets += [(_wildcards(names), scheme) for scheme, names in layers.items()]
    elif settings.get("quant_algo"):
        targets.append((_everything, _algorithm(settings)))
    return Quantization(tuple(targets), bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")))


def _algorithm(settings: Settings, where: str = "") -> Scheme:
    name, size = settings["quant_algo"].upper(), settings.get("group_size")
    if (scheme := _ALGORITHMS.get(name)) is None:
        raise unsupported(f"with the quant_algo {name}{where}: only {', '.join(_ALGORITHMS)}")
    if size and size != (wanted := {"nvfp4": 16, "fp8_128x128": 128}.get(scheme.weights, size)):
        raise unsupported(f"with a group_size of {size} for {name}{where}: only {wanted}")
    return scheme


def _wildcards(patterns: Iterable[str]) -> Callable[[str], bool]:
    """They also accept the modules inside those that they name, such as the experts of a layer."""
    names = set(patterns)
    wild = re.compile("|".join(fnmatch.translate(each) for each in names if "*" in each))

    def accepts(name: str) -> bool:
        return name in names or bool(wild.fullmatch(name)) or ("." in name and accepts(name.rpartition(".")[0]))

    return accepts


_READERS = {"fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
