"""Random calls of `moe`."""

import torch

import samebits as sb
from support import BF16, F16, normal

# The type or format of x, and that of the weights.
PLAIN, BLOCKS = (BF16, BF16), ("fp8_1x128", "fp8_128x128")
FORMATS = [
    PLAIN,
    BLOCKS,
    (F16, F16),
    (BF16, "mxfp4"),
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_row"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
]


def encoded(x, kind):
    if not isinstance(kind, str):
        return x.to(kind)
    return sb.quantize(x, kind, scale={"fp8_tensor": 0.02, "nvfp4": 0.003}.get(kind))


def random_ids(tokens, top_k, experts, device, seed=0):
    """A token may name an expert twice."""
    return torch.randint(experts, (tokens, top_k), generator=torch.Generator().manual_seed(seed)).to(device)


def layer(device, formats=PLAIN, *, tokens=37, top_k=3, experts=5, hidden=160, inner=128, mean=0.0, biased=False):
    """The arguments of a call."""
    call = {
        "x": encoded(normal((tokens, hidden), device, 1, mean), formats[0]),
        "w_gate_up": encoded(normal((experts, 2 * inner, hidden), device, 2) / max(hidden, 1) ** 0.5, formats[1]),
        "w_down": encoded(normal((experts, hidden, inner), device, 3) / max(inner, 1) ** 0.5, formats[1]),
        "expert_ids": random_ids(tokens, top_k, experts, device),
        "expert_weights": normal((tokens, top_k), device, 4).softmax(-1),
    }
    if biased:
        call["gate_up_bias"] = normal((experts, 2 * inner), device, 5).to(BF16)
        call["down_bias"] = normal((experts, hidden), device, 6)
    return call
