"""Where trials run. A trial sees NumPy arrays alone, so it reads the same for every back end."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from samebits.check.trial import Array

Operator = Callable[..., Any]


class Backend(Protocol):
    name: str

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Array: ...

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Array]:
        """The same call in each of the circumstances that this back end has."""


class Cpu:
    name = "CPU"

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Array:
        out: Array = operator(*operands, **options)
        return out

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Array]:
        """From several threads at once."""
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda _: self.run(operator, *operands, **options), range(3)))
