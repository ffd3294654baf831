"""The operators as plain FP64 mathematics, on the inputs' device. Nothing here calls samebits or knows its tiles."""

import math

import torch


def values(x):
    """A tensor's or a `Quantized`'s values."""
    if isinstance(x, torch.Tensor):
        return x.double()
    return x.data.double().mul_(x.scale.double().reshape(()))


def gemm(a, b, alpha=1.0, bias=None):
    """The result, and the sum of its terms' magnitudes, which rounding errors are proportional to."""
    a, b = values(a), values(b).mT
    bias = 0.0 if bias is None else bias.double()
    return alpha * (a @ b) + bias, abs(alpha) * (a.abs() @ b.abs()) + abs(bias)


def activation(x, kind, slope=1.0, limit=None, up_offset=0.0, interleaved=False):
    """The result, and what the function of the gate is multiplied by."""
    x, up = x.double(), torch.ones((), device=x.device)
    if kind in ("swiglu", "geglu", "geglu_tanh"):
        x, up = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.tensor_split(2, -1)
        limit = limit or math.inf
        x, up = x.clamp(max=limit), up.clamp(-limit, limit) + up_offset
    if kind == "relu":
        share = x > 0
    elif kind in ("silu", "swiglu"):
        share = torch.sigmoid(slope * x)
    elif kind in ("gelu", "geglu"):
        share = torch.erfc(-x / math.sqrt(2)) / 2
    else:
        share = (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return (x * share).masked_fill(x == -math.inf, 0) * up, up


def head_values(x):
    """`values`, where an "fp8_tensor" operand may have a scale for each head."""
    if isinstance(x, torch.Tensor) or x.format != "fp8_tensor":
        return values(x)
    return x.data.double().mul_(x.scale.double().reshape(-1, 1))


def real_rows(x, offsets, starts, lens):
    """The index in `x` of each sequence's real rows, clamped to the tensor."""
    offsets, starts, lens = (a.tolist() if isinstance(a, torch.Tensor) else a for a in (offsets, starts, lens))
    rows = x.shape[-3]
    for b in range(len(x) if offsets is None else len(offsets) - 1):
        first, end = (0, rows) if offsets is None else (min(max(offset, 0), rows) for offset in offsets[b : b + 2])
        begin = first if starts is None else min(first + max(starts[b], 0), end)
        real = slice(begin, end if lens is None else min(begin + max(lens[b], 0), end))
        yield (b, real) if offsets is None else real


def visible(queries, keys, causal, window, align, device):
    """Whether real query i sees real key j."""
    diagonal = torch.arange(queries, device=device)[:, None] + (keys - queries if align == "bottom_right" else 0)
    distance = torch.arange(keys, device=device) - diagonal
    left, right = window or (None, None)
    seen = torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        seen &= distance >= -left
    if right is not None:
        seen &= distance <= right
    return seen & (distance <= 0) if causal else seen


def attention(
    q, k, v, *, causal=False, window=None, align="bottom_right", scale=None, sinks=None, softcap=None,
    q_offsets=None, q_starts=None, q_lens=None, kv_offsets=None, kv_starts=None, kv_lens=None, kv_positions=None,
):  # fmt: skip
    """`out`, `lse`, and the weighted mean of |v|, which rounding errors are proportional to."""
    del kv_positions  # they move the tiles, not the mathematics
    q, k, v = head_values(q), head_values(k), head_values(v)
    heads, dim = q.shape[-2:]
    group = heads // k.shape[-2]
    scale = dim**-0.5 if scale is None else scale
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.double()

    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    magnitude = torch.zeros_like(out)
    lse = sinks.expand(q.shape[:-1]).clone()
    sides = real_rows(q, q_offsets, q_starts, q_lens), real_rows(k, kv_offsets, kv_starts, kv_lens)
    for queries, keys in zip(*sides, strict=True):
        hidden = ~visible(len(q[queries]), len(k[keys]), causal, window, align, q.device)[:, None]
        for kv_head in range(k.shape[-2]):
            own = slice(kv_head * group, (kv_head + 1) * group)
            logits = (scale * q[queries][:, own]) @ k[keys][:, kv_head].T
            if softcap is not None:
                logits.div_(softcap).tanh_().mul_(softcap)
            total = torch.logaddexp(logits.masked_fill_(hidden, -math.inf).logsumexp(-1), sinks[own])
            weights = logits.sub_(total[..., None]).exp_().masked_fill_(hidden, 0.0)
            out[queries][:, own] = weights @ v[keys][:, kv_head]
            magnitude[queries][:, own] = weights @ v[keys][:, kv_head].abs()
            lse[queries][:, own] = total
    return out, lse, magnitude
