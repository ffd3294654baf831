"""The logits of a call with `labels`. The loss needs a chunk at a time, so all are computed only if they are read."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from samebits.hf.support import refusal

aten = torch.ops.aten
_BESIDE_THE_LOSS = (
    "watching the gradient of logits that the loss from labels doesn't pass through; hook lm_head instead"
)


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

    def untyped_storage(self) -> Any:
        return self.plain().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self.plain().__dlpack__(**options)

    def register_hook(self, hook: Any) -> NoReturn:
        raise refusal(_BESIDE_THE_LOSS)

    def retain_grad(self) -> NoReturn:
        raise refusal(_BESIDE_THE_LOSS)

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


def deferred(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, head: Any) -> Any:
    """`function(x)`, which applies this head, with its gradients."""
    places = [(each._parameters, name) for each in head.modules() for name in each._parameters]
    trained = [(holder, name) for holder, name in places if getattr(holder[name], "requires_grad", False)]
    return _Recorded.apply(function, head.out_features, trained, x, *(holder[name] for holder, name in trained))  # type: ignore[no-untyped-call]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, width: int, places: Any, x: torch.Tensor, *_: torch.Tensor) -> Any:
        ctx.function, ctx.places = function, places
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        like = torch.empty(*x.shape[:-1], width, dtype=x.dtype, device="meta")
        return Deferred(functools.partial(torch.no_grad()(function), x.detach()), like, x.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise refusal("a second derivative, so a backward pass can't run with create_graph=True")
        # Differentiating by the parameters themselves would run their hooks twice.
        parameters = [holder[name] for holder, name in ctx.places]
        x, *aliases = inputs = [each.detach().requires_grad_() for each in (*ctx.saved_tensors, *parameters)]
        try:
            _place(ctx.places, aliases)
            with torch.enable_grad():
                result = ctx.function(x)
        finally:
            _place(ctx.places, parameters)
        return None, None, None, *torch.autograd.grad(result, inputs, grad, allow_unused=True)


def _place(places: Any, tensors: list[torch.Tensor]) -> None:
    for (holder, name), tensor in zip(places, tensors, strict=True):
        holder[name] = tensor
