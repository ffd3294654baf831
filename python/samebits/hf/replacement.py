"""How a module takes another forward pass."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from samebits.hf.custody import Custodian
from samebits.hf.sharding import own_class, set_own_class


class Replacement(Custodian):
    """A stock module takes a subclass of this and of its own class. So its parameters, hooks and ties all stay."""

    stock: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Code such as `type(module)(config)` gets a stock module, since nothing has planned for the new one."""
        self.__class__ = self.stock  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle can't find a class that was made at run time by its name."""
        return _blank, type(self).__bases__, self.__getstate__()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@functools.cache
def combined(replacement: Any, stock: type) -> type[Replacement]:
    """One with no forward pass of its own keeps the stock name, which transformers saves and looks things up by."""
    if replacement.forward is nn.Module.forward:
        return type(stock.__name__, (replacement, stock), {"stock": stock, "__module__": stock.__module__})
    return type(f"Samebits{stock.__name__}", (replacement, stock), {"stock": stock})


def replace(module: nn.Module, replacement: type[Replacement]) -> None:
    bases: tuple[type, type] = replacement, stock_class(module)
    set_own_class(module, combined(*bases))


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module.stock if isinstance(module, Replacement) else own_class(module)


def full_name(module: nn.Module) -> str:
    """Classes go by name, so that none has to be imported. A subclass may compute anything, and doesn't match."""
    cls = stock_class(module)
    return f"{cls.__module__}.{cls.__name__}"


def _blank(replacement: type, stock: type) -> Replacement:
    return object.__new__(combined(replacement, stock))
