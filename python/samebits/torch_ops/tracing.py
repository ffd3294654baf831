"""What `torch.compile` traces in place of the extension's functions: the same calls, through `torch.ops.samebits`."""

from collections.abc import Callable
from typing import Any

from samebits.torch_ops.library import OPERATORS, Operator


def stand_in(name: str) -> Callable[..., Any]:
    """Like the extension's function of this name, it takes the public function's arguments in their order."""
    return lambda *values: _call(OPERATORS[name], values)


def _call(operator: Operator, values: tuple[Any, ...]) -> Any:
    arguments = dict(zip(operator.names, values, strict=True))
    given = {name: arguments[name] for name in operator.destinations if arguments[name] is not None}
    overload = operator.out if given else operator.default
    flat: dict[str, Any] = {}
    for name, kind, parts in overload.parameters:
        flat.update(zip(parts, kind.split(arguments[name]), strict=False))
    made = overload.op(**flat)

    if operator.only_out and given:
        return given["out"]
    made = made if len(operator.results) > 1 else (made,)
    tensors = [given.get(name, tensor) for name, tensor in zip(operator.results, made, strict=True)]
    return operator.declared.assemble(arguments, tensors)
