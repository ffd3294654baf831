"""Tensors that only mean something together: a quantized matrix's elements and its scales."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.hf.support import refusal

WRITE = (
    "writing to a quantized weight or its scales, which would no longer match; pass 16-bit weights to "
    "load_state_dict, or call samebits.hf.unpatch(model) first"
)
CAST = (
    "casting a quantized weight or its scales; move the model with .to(device) alone, choose its dtype when you load "
    "it, or call samebits.hf.unpatch(model) first"
)


class Sealed(torch.Tensor):
    """Can be read, viewed, copied and moved, but not written or cast.

    PyTorch's dispatcher sees every route to a tensor's memory, also through `.data`, views and `state_dict`, which no
    module's method or version counter does. Kernels take `plain`, and pay nothing.
    """

    plain: torch.Tensor  # the same memory
    seal: object  # which the tensors of one matrix share

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, plain: torch.Tensor, seal: object) -> "Sealed":
        with torch.inference_mode(plain.is_inference()):  # a view must be of its base's kind
            self = torch.Tensor._make_subclass(cls, plain)
        self.plain, self.seal = plain, seal
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        for each in op._schema.arguments:
            written = each.alias_info and each.alias_info.is_write
            if written and any(isinstance(x, Sealed) for x in tree_leaves(given.get(each.name))):
                raise refusal(WRITE)
        if op is torch.ops.aten.copy_.default and args[0].dtype != args[1].dtype:
            raise refusal(CAST)
        if op is torch.ops.aten._to_copy.default and kwargs.get("dtype") not in (None, args[0].dtype):
            raise refusal(CAST)

        plain_args, plain_kwargs = tree_map_only(Sealed, lambda x: x.plain, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        return tree_map_only(torch.Tensor, lambda view: Sealed(view, args[0].seal), result) if op.is_view else result

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> NoReturn:
        raise refusal(WRITE)

    def tolist(self) -> Any:
        return self.plain.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain.numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sealed({self.plain!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds plain tensors, which `torch.load` reads anywhere."""
        return self.plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.plain.clone()


def unsealed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.plain if isinstance(tensor, Sealed) else tensor.detach()
