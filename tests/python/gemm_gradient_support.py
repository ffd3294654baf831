"""Gradients of the products by autograd, and PyTorch's own 16-bit layers, whose error sets their limit."""

import torch
from torch.nn import functional

import samebits as sb
from support import normal, relative_error

GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=1.5, up_offset=1.0, interleaved=True)
ACTIVATIONS = (
    *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "swiglu", "geglu", "geglu_tanh"),
    *(sb.Activation("softcap", limit=2.0), GPT_OSS),
)


def activation_name(kind):
    return getattr(kind, "kind", str(kind)) + "_interleaved" * getattr(kind, "interleaved", False)


def drawn(shapes, dtype, device, scale=1.0):
    """A normal tensor for each name. `scale` is one number, or has one for some names."""
    scales = scale if isinstance(scale, dict) else dict.fromkeys(shapes, scale)
    return {
        name: (normal(shape, device, seed) * scales.get(name, 1.0)).to(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def gradients(function, inputs, grad=None, **options):
    """The result under "out", and each input's gradient under its name. By default `grad` is normal, and fits BF16."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = function(**leaves, **options)
    grad = normal(out.shape, out.device, 99).bfloat16() if grad is None else grad
    found = torch.autograd.grad(out, tuple(leaves.values()), grad.to(out.dtype))
    return dict(zip(leaves, found, strict=True)) | {"out": out.detach()}


def assert_as_accurate(ours, exact, stock, inputs, **options):
    """Each gradient is within 1.25 times the error of `stock`'s, and the result has the bits that inference gives."""
    __tracebackhide__ = True
    got, limits = gradients(ours, inputs, **options), gradients(stock, inputs, **options)
    wanted = gradients(exact, {name: x.double() for name, x in inputs.items()}, **options)
    assert torch.equal(got["out"], ours(**inputs, **options))
    for name, x in inputs.items():
        assert (got[name].shape, got[name].dtype) == (x.shape, x.dtype), name
        error, limit = relative_error(got[name], wanted[name]), 1.25 * relative_error(limits[name], wanted[name])
        assert error <= limit, f"the gradient of {name} has an error of {error:.2e}, and the limit is {limit:.2e}"


def stock_activation(x, kind):
    if kind is None:
        return x
    kind, up = sb.Activation(kind) if isinstance(kind, str) else kind, 1
    if kind.kind == "softcap":
        return kind.limit * torch.tanh(x / kind.limit)
    if kind.interleaved:
        gate, up = x[..., ::2].clamp(max=kind.limit), x[..., 1::2].clamp(-kind.limit, kind.limit)
        return gate * torch.sigmoid(gate * kind.slope) * (up + kind.up_offset)
    if "glu" in kind.kind:
        x, up = x.chunk(2, -1)
    if "gelu" in kind.kind or "geglu" in kind.kind:
        return functional.gelu(x, approximate="tanh" if "tanh" in kind.kind else "none") * up
    return getattr(functional, "silu" if kind.kind == "swiglu" else kind.kind)(x) * up


def stock_gemm(a, b, alpha=1.0, bias=None, activation=None, residual=None):
    if b.ndim == 2 and alpha == 1:
        out = functional.linear(a, b, bias)
    else:
        out = alpha * (a @ b.mT) + (0 if bias is None else bias)
    return stock_activation(out, activation) + (0 if residual is None else residual)
