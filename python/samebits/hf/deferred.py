"""The logits of a call with `labels`. The loss needs a chunk at a time, so all are computed only if they are read."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Deferred(torch.Tensor):
    """A tensor whose values are computed when they are first used. PyTorch's dispatcher sees every such use."""

    _compute: Callable[[], torch.Tensor]
    _computed: torch.Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compute: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device) -> "Deferred":
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        self._compute, self._computed = compute, None
        return self

    def plain(self) -> torch.Tensor:
        if self._computed is None:
            self._computed = self._compute()
        return self._computed

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        # accelerate converts all of a model's results to FP32, and DDP may clone them.
        is_copy = op in (aten._to_copy.default, aten.clone.default) and first._computed is None
        if is_copy and kwargs.get("device") in (None, first.device):
            like = torch.empty(first.shape, dtype=kwargs.get("dtype") or first.dtype, device="meta")
            compute = first._compute
            return Deferred(lambda: compute().to(like.dtype, copy=True), like, first.device)
        args, kwargs = tree_map_only(Deferred, Deferred.plain, (args, kwargs))
        return op(*args, **kwargs)

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.plain().clone()


def deferred(
    function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, width: int, parameters: Iterable[torch.Tensor]
) -> Any:
    """`function(x)`, which has this width and reads these parameters, with its gradients."""
    return _Recorded.apply(function, width, x, *(each for each in parameters if each.requires_grad))  # type: ignore[no-untyped-call]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, width: int, x: torch.Tensor, *parameters: torch.Tensor) -> Any:
        ctx.function, ctx.parameters = function, parameters
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        like = torch.empty(*x.shape[:-1], width, dtype=x.dtype, device="meta")
        return Deferred(functools.partial(torch.no_grad()(function), x.detach()), like, x.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        x, is_second = ctx.saved_tensors[0].detach().requires_grad_(), torch.is_grad_enabled()
        with torch.enable_grad():
            result = ctx.function(x)
        inputs = x, *ctx.parameters
        return None, None, *torch.autograd.grad(result, inputs, grad, create_graph=is_second, allow_unused=True)
