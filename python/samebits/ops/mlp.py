"""A dense MLP as one operator, so that its backward pass needn't keep the hidden activations. See docs/gemm.md."""

import dataclasses
from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.activation import activation as activate
from samebits.ops.gemm import gemm, gemm_forward, merged_gemm_forward
from samebits.ops.gemm_backward import Part, before_activation, gradients_of_parts, summed_to
from samebits.ops.operands import Form, begin_forward, is_half, rounded
from samebits.ops.options import Activation, Tuning
from samebits.ops.quantize import Quantized
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed

_OF_FIRST_LAYER = frozenset({"x", "w_gate", "w_up", "gate_bias", "up_bias"})


def mlp(
    x: Array,
    w_gate: Array | Quantized,
    w_up: Array | Quantized | None,
    w_down: Array | Quantized,
    *,
    activation: str | Activation = "swiglu",
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    residual: Array | None = None,
    out_dtype: DType | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes `gemm(merged_gemm(x, w_gate, w_up, activation=activation), w_down, residual=residual)`, bit for bit.

    Under autograd it keeps less than those two calls do: the backward pass computes the hidden activations again.

    Args:
        x: `[M, K]`, in BF16 or FP16.
        w_up: Without it, the first product is `gemm` with `w_gate` alone.
    """
    return routed("mlp")(
        x, w_gate, w_up, w_down, activation, gate_bias, up_bias, down_bias, residual, out_dtype, tuning
    )


@results_of(mlp)
def _results(x: Array, w_down: Any, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec((x.shape[0], w_down.shape[0]), out_dtype or x.dtype),)


def _forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    forms = begin_forward(needs, arguments, "x")
    x, w_gate, w_up, w_down = (arguments[name] for name in ("x", "w_gate", "w_up", "w_down"))
    ranks = {len(matrix.shape) for matrix in (x, w_gate, w_down)}
    has_stray_bias = w_up is None and arguments["up_bias"] is not None
    if ranks != {2} or getattr(x, "itemsize", 1) != 2 or arguments["activation"] is None or has_stray_bias:
        mlp(**arguments)  # raises the error, which the two products alone would miss
    options = {"activation": arguments["activation"], "tuning": arguments["tuning"]}
    if w_up is None:
        hidden, preactivation = gemm_forward(x, w_gate, bias=arguments["gate_bias"], **options)
    else:
        biases = {"first_bias": arguments["gate_bias"], "second_bias": arguments["up_bias"]}
        hidden, preactivation = merged_gemm_forward(x, w_gate, w_up, **biases, **options)
    last = {name: arguments[name] for name in ("residual", "out_dtype", "tuning")}
    out = gemm(hidden, w_down, bias=arguments["down_bias"], **last)
    kept = {"x": x if needs & {"w_gate", "w_up"} else None, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    return out, kept | options | {"forms": forms, "preactivation": preactivation, "half": is_half(x)}


@gradient_of(mlp, *_OF_FIRST_LAYER, "w_down", "down_bias", "residual", forward=_forward)
def _gradients(needs: frozenset[str], grad: Array, *, forms: dict[str, Form], **kept: Any) -> Gradients:
    found = {"residual": summed_to(forms["residual"], grad, kept["half"])} if "residual" in needs else {}

    def layer(needs: frozenset[str], grad: Array, name: str, x: Any, *stems: str) -> Gradients:
        matrices = {stem: kept[f"w_{stem}"] for stem in stems if kept[f"w_{stem}"] is not None}
        parts = [Part(f"w_{stem}", f"{stem}_bias", matrix, matrix.shape[0]) for stem, matrix in matrices.items()]
        return gradients_of_parts(needs, grad, forms, name, x, parts, kept["tuning"])

    # The hidden activations are freed before their gradient is allocated, and that before the first layer's are.
    grad, kind = rounded(grad, kept["half"]), kept["activation"]
    in_halves = dataclasses.replace(kind, interleaved=False) if isinstance(kind, Activation) else kind
    hidden = activate(kept["preactivation"], in_halves) if "w_down" in needs else None
    found |= layer(needs, grad, "hidden", hidden, "down")
    del hidden
    if needs & _OF_FIRST_LAYER:
        grad = before_activation(layer(frozenset({"hidden"}), grad, "hidden", None, "down")["hidden"], **kept)
        found |= layer(needs, grad, "x", kept["x"], "gate", "up")
    return found
