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


def _own(value: Any) -> Any:
    return value.array.copy() if isinstance(value, Updated) else value
