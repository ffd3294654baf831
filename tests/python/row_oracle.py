"""The row operators as plain FP64 mathematics, and the sampler as a sort. Nothing here calls samebits."""

import torch


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0, gate=None):
    x = x.double()
    out = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        out *= weight.double() + weight_offset
    return out if gate is None else out * torch.nn.functional.silu(gate.double())


def log_softmax(x, temperature=1.0):
    return (x.double() / torch.as_tensor(temperature, device=x.device).double()[..., None]).log_softmax(-1)


def ranking(x):
    """Each row's indices from the largest value down. NaN is first, and equal values keep their order."""
    return x.double().sort(stable=True, dim=-1, descending=True).indices


def distribution(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Each token's probability of being drawn from one row."""
    order = ranking(logits)
    ranked = log_softmax(logits, temperature).exp()[order]
    if top_k:
        ranked[top_k:] = 0
    if top_p is not None:
        ranked[1:][ranked.cumsum(0)[:-1] >= top_p * ranked.sum()] = 0
    if min_p is not None:
        ranked[ranked < min_p * ranked[0]] = 0
    return torch.empty_like(ranked).index_copy_(0, order, ranked / ranked.sum())


def philox(key, counter):
    """Philox4x32-10, of two and four words."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def uniform(seed, position):
    """The number from 0 to 1 that a seed and a position draw."""
    key, counter = (divmod(number % 2**64, 2**32)[::-1] for number in (seed, position))
    low, high, _, _ = philox(key, (*counter, 0, 0))
    return (high * 2**32 + low) / 2**64
