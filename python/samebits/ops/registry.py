"""What `torch.ops.samebits` needs to know of each operator, beside its signature."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from samebits import _core
from samebits._frameworks import ArraySpec

Route = Mapping[str, Callable[..., Any]]

EXTENSION: Route = vars(_core.operators)
# AOTAutograd runs an operator's gradient on tensors without memory. Its calls then go through `torch.ops.samebits`.
ROUTE = ContextVar("samebits_route", default=EXTENSION)

Results: TypeAlias = tuple[ArraySpec | None, ...]
Assemble: TypeAlias = Callable[[Mapping[str, Any], Sequence[Any]], Any]
_Describe = TypeVar("_Describe", bound=Callable[..., Results])


def those_present(arguments: Mapping[str, Any], arrays: Sequence[Any]) -> Any:
    present = tuple(array for array in arrays if array is not None)
    return present if len(present) > 1 else present[0]


@dataclass(frozen=True)
class Operator:
    """An operator, as its module declares it.

    Attributes:
        function: The public function.
        describe: Its fake kernel. It takes the call's arguments by name, and gives the shape and type of every result,
            or `None` for one that wasn't asked for. Shapes may be symbolic. Only the real call checks the arguments.
        results: For each array that it can return, the parameter that can receive it, or else its own name.
        updates: The parameters whose elements it changes in place.
        assemble: From the arguments and those arrays to what the extension returns.
    """

    function: Callable[..., Any]
    describe: Callable[..., Results]
    results: tuple[str, ...]
    updates: tuple[str, ...]
    assemble: Assemble


OPERATORS: dict[str, Operator] = {}


def results_of(
    *functions: Callable[..., Any],
    names: tuple[str, ...] = ("out",),
    updates: tuple[str, ...] = (),
    assemble: Assemble = those_present,
) -> Callable[[_Describe], _Describe]:
    """Declares these functions as operators, with the decorated one as their `describe`."""

    def declare(describe: _Describe) -> _Describe:
        OPERATORS.update({each.__name__: Operator(each, describe, names, updates, assemble) for each in functions})
        return describe

    return declare


Gradients: TypeAlias = dict[str, Any]


class NoGradientError(ValueError):
    """A call has no gradient. Nothing has been computed or written."""


@dataclass(frozen=True)
class Derivative:
    """How autograd differentiates an operator. Both functions run without gradients, and only on PyTorch's tensors.

    Attributes:
        inputs: The parameters that have a gradient. Any other that requires one is refused by name.
        forward: Takes `needs`, the set of those whose gradients are wanted, and the call's arguments by name. It
            may raise `NoGradientError`. Otherwise it returns what the operator does, bit for bit, and a dictionary
            of what to keep. Tensors, also inside a `Quantized`, are kept as autograd's saved tensors.
        backward: Takes `needs`, the gradient of each result, and what was kept, by name. A result that the loss doesn't
            depend on has `None`, and a gradient may have any strides. It returns the inputs' gradients by name.
    """

    inputs: tuple[str, ...]
    forward: Callable[..., tuple[Any, dict[str, Any]]]
    backward: Callable[..., Gradients]


DERIVATIVES: dict[str, Derivative] = {}
_Backward = TypeVar("_Backward", bound=Callable[..., Gradients])


def gradient_of(
    function: Callable[..., Any], *inputs: str, forward: Callable[..., tuple[Any, dict[str, Any]]] | None = None
) -> Callable[[_Backward], _Backward]:
    """Declares the decorated function as this operator's `backward`. The default `forward` keeps every argument."""

    def keep_all(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
        return function(**arguments), arguments

    def declare(backward: _Backward) -> _Backward:
        DERIVATIVES[function.__name__] = Derivative(inputs, forward or keep_all, backward)
        return backward

    return declare
