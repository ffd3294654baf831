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


def real_rows(starts, lens, batch, rows):
    """The slice of a sequence's real rows, clamped to the tensor."""
    begin = 0 if starts is None else min(max(int(starts[batch]), 0), rows)
    length = rows if lens is None else max(int(lens[batch]), 0)
    return slice(begin, min(begin + length, rows))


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
    q, k, v, *, causal=False, window=None, align="bottom_right", scale=None, sinks=None,
    q_starts=None, q_lens=None, kv_starts=None, kv_lens=None, kv_positions=None,
):  # fmt: skip
    """`out`, `lse`, and the weighted mean of |v|, which rounding errors are proportional to."""
    del kv_positions  # they move the tiles, not the mathematics
    q, k, v = values(q), values(k), values(v)
    batch, rows, heads, dim = q.shape
    group = heads // k.shape[2]
    scale = dim**-0.5 if scale is None else scale
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.double()

    out = q.new_zeros(batch, rows, heads, v.shape[3])
    magnitude = torch.zeros_like(out)
    lse = sinks.expand(batch, rows, heads).clone()
    for b in range(batch):
        queries, keys = real_rows(q_starts, q_lens, b, rows), real_rows(kv_starts, kv_lens, b, k.shape[1])
        hidden = ~visible(queries.stop - queries.start, keys.stop - keys.start, causal, window, align, q.device)
        for h in range(heads):
            logits = (scale * q[b, queries, h] @ k[b, keys, h // group].T).masked_fill_(hidden, -math.inf)
            total = torch.logaddexp(logits.logsumexp(-1), sinks[h])
            weights = (logits - total[:, None]).exp_().masked_fill_(hidden, 0.0)
            out[b, queries, h] = weights @ v[b, keys, h // group]
            magnitude[b, queries, h] = weights @ v[b, keys, h // group].abs()
            lse[b, queries, h] = total
    return out, lse, magnitude
