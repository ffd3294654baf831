"""Where trials run. A trial sees NumPy arrays alone, so it reads the same for every back end."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from samebits.check.trial import Array

Operator = Callable[..., Any]
"""Returns an array, a `Quantized` or a tuple of them. For `rerun`, it takes `tuning=`."""


@dataclass(frozen=True)
class Updated:
    """An argument that the operator writes to. Each call gets a copy, which the operator returns for a trial to see."""

    array: Array


class Backend(Protocol):
    name: str
    device: str  # as PyTorch names it

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Any: ...

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Any]:
        """The same call in each of the circumstances that this back end has."""


class Cpu:
    name, device = "CPU", "cpu"

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Any:
        return operator(*map(_own, operands), **{name: _own(value) for name, value in options.items()})

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Any]:
        """From several threads at once."""
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda _: self.run(operator, *operands, **options), range(3)))


def repeats(backend: Backend, operator: Operator, *operands: Any, **options: Any) -> list[tuple[Any, Any]]:
    """A call's result, beside that of each rerun."""
    first = backend.run(operator, *operands, **options)
    return [(first, other) for other in backend.rerun(operator, *operands, **options)]


def replay(backend: Backend, operator: Operator, *operands: Any, **options: Any) -> tuple[Any, Any]:
    """A call's result, beside the CPU's."""
    return backend.run(operator, *operands, **options), Cpu().run(operator, *operands, **options)


def with_state(operator: Operator) -> Operator:
    """An operator that also returns its last operand, which it has updated."""
    return lambda *operands, **options: (operator(*operands, **options), operands[-1])


def _own(value: Any) -> Any:
    return value.array.copy() if isinstance(value, Updated) else value
