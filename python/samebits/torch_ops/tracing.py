"""What `torch.compile` traces in place of the extension's functions: the same calls, through `torch.ops.samebits`."""

from collections.abc import Callable
from typing import Any

from samebits import Quantized
from samebits.torch_ops.library import OPERATORS, Operator


def stand_in(name: str) -> Callable[..., Any]:
    """Like the extension's function of this name, it takes the public function's arguments in their order."""
    if name == "gdn":
        return lambda prefill, *values: _call(
            OPERATORS["gdn_prefill" if prefill else "gdn_decode"], OPERATORS["gdn_decode"].names, values
        )
    return lambda *values: _call(OPERATORS[name], OPERATORS[name].names, values)


def _call(operator: Operator, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    arguments = dict(zip(names, values, strict=True))
    given = {name: arguments[name] for name in operator.destinations if arguments[name] is not None}
    overload = operator.out if given else operator.default
    flat: dict[str, Any] = {}
    for name, kind, parts in overload.parameters:
        flat.update(zip(parts, kind.split(arguments[name]), strict=False))
    made = overload.op(**flat)

    if operator.only_out and given:
        return given["out"]
    if len(operator.results) == 1 or operator.name == "quantize":
        return made
    if arguments.get("out_format") is not None:
        return Quantized(made[0], made[1], arguments["out_format"], global_scale=made[2])
    tensors = [given.get(name, tensor) for name, tensor in zip(operator.results, made, strict=True)]
    tensors = [tensor for tensor in tensors if tensor is not None]
    return tuple(tensors) if len(tensors) > 1 else tensors[0]
