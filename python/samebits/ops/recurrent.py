"""What the derivatives of Gated DeltaNet and its convolution share."""

from collections.abc import Callable
from typing import Any

from samebits.ops.registry import Gradients, NoGradientError, gradient_of


def differentiate(function: Callable[..., Any], backward: Callable[..., Any], *inputs: str) -> None:
    """Declares that `backward` returns the gradients of these inputs, in their order, from `function`'s arguments.

    The state is a constant start. A call that writes one is refused: that would destroy the start, and a later call
    that went on from it would silently cut the gradient.
    """

    def forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
        kept = {name: value for name, value in arguments.items() if name != "out"}
        wanted = next(name for name in inputs if name in needs)
        rule = f"{wanted} requires grad, and a state has no gradient, so {function.__name__}"
        for name in "snapshots", "snapshot_slots":
            if kept.pop(name, None) is not None:
                raise NoGradientError(f"{rule} takes no {name}; use torch.no_grad()")
        if kept.pop("update_state"):
            raise NoGradientError(f"{rule} needs update_state=False, or else torch.no_grad()")
        return function(**arguments), kept

    @gradient_of(function, *inputs, forward=forward)
    def _(needs: frozenset[str], grad: Any, **kept: Any) -> Gradients:
        return dict(zip(inputs, backward(grad.contiguous(), **kept), strict=False))
