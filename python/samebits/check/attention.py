"""Attention's trials. Bits are compared in FP32, where rounding can't hide a changed sum."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats
from samebits.check.trial import Array, Finding, Trial, each, encode, normal, same_bits, within_limits

TOKENS = 1200  # more than one segment of keys
MOST_KEYS = 1 << 20


def trials(backend: Backend) -> Iterator[Trial]:
    yield from each("attention", {"accurate": accurate}, ("BF16", "FP16", "E4M3"), backend)
    over_fp8 = {"accurate at 1M keys": at_most_keys, "accurate under BF16 q": partial(accurate, q_element="BF16")}
    yield from each("attention", over_fp8, ["E4M3"], backend)
    yield Trial("attention", "accurate when scaled", "MXFP8", partial(accurate_in_mxfp8, backend))
    promises = {"repeatable": repeatable, "batch-invariant": batch, "split-invariant": split}
    layouts = {"layout-invariant": layout, "layout-invariant when paged": partial(layout, in_pages=True)}
    yield from each("attention", promises | layouts, ("BF16", "E4M3"), backend)
    gradients = {"accurate": accurate_gradients, "batch-invariant": batch_of_gradients}
    yield from each("attention_backward", gradients, ["BF16"], backend)


def _one_head(keys: int, qk_mean: int, v_mean: int) -> tuple[Array, Array, Array]:
    """32 queries of 128 make the 4096 outputs over which the limits are stated."""
    q, k, v = (normal(1, rows, 1, 128, seed=seed) for seed, rows in enumerate((32, keys, keys)))
    return q + qk_mean, k + qk_mean, v + v_mean


def _limit(element: str, v_mean: int) -> float:
    return (1.5e-2 if v_mean else 3e-2) if element == "E4M3" else 4e-3


def accurate(backend: Backend, element: str, q_element: str | None = None) -> Finding:
    elements = q_element or element, element, element

    def case(keys: int, mean: int, spike: bool) -> tuple[str, Array, Array, float]:
        q, k, v = _one_head(keys, qk_mean=0 if spike else mean, v_mean=mean)
        if spike:  # axis 0 serves the first key alone, and gives it a logit of 9 with every query
            q[..., 0], k[..., 0], k[:, 0] = 8, 0, 0
            k[:, 0, :, 0] = 9 / 8 * np.sqrt(q.shape[-1])
        operands = list(map(encode, (q, k, v), elements))
        out = backend.run(sb.attention, *operands, out_dtype="bfloat16")
        name = f"{keys} keys, mean {mean}" + ", a logit of 9" * spike
        return name, out, reference.attention(*operands), _limit(elements[0], mean)

    return within_limits(case(keys, mean, spike) for keys in (256, 8192) for mean in (0, 1) for spike in (False, True))


def at_most_keys(backend: Backend, element: str) -> Finding:
    """Long FP8 sums of one sign are where tensor cores lose most. Repeating the keys leaves the exact result alone."""
    block = 4096
    q, k, v = (encode(x, element) for x in _one_head(block, qk_mean=0, v_mean=1))
    repeated = (replace(x, data=np.tile(x.data, (1, MOST_KEYS // block, 1, 1))) for x in (k, v))
    out = backend.run(sb.attention, q, *repeated, out_dtype="bfloat16")
    return within_limits([("V of mean 1", out, reference.attention(q, k, v), _limit(element, v_mean=1))])


def accurate_in_mxfp8(backend: Backend) -> Finding:
    """Blocks get scales that differ, so that one applied to the wrong block shows."""
    rng = np.random.default_rng(0)
    inputs = (x * 2.0 ** rng.integers(-2, 2, (*x.shape[:-1], 4)).repeat(32, -1) for x in _one_head(TOKENS, 0, 0))
    operands = [sb.quantize(x.astype("float32"), "mxfp8", axis=axis) for x, axis in zip(inputs, (3, 3, 1), strict=True)]
    out = backend.run(sb.attention, *operands, out_dtype="bfloat16")
    return within_limits([(f"{TOKENS} keys", out, reference.attention(*operands), 4e-3)])


def _requests(count: int, tokens: int, seed: int) -> list[Array]:
    return [normal(count, tokens, heads, 64, seed=seed + i) for i, heads in enumerate((2, 1, 1))]


def _causal(backend: Backend, element: str, *operands: Array, **options: Any) -> Any:
    encoded = (encode(x, element) for x in operands)
    return backend.run(sb.attention, *encoded, causal=True, out_dtype="float32", **options)


def repeatable(backend: Backend, element: str) -> Finding:
    operands = (encode(x, element) for x in _requests(1, TOKENS, seed=0))
    return same_bits(repeats(backend, sb.attention, *operands, causal=True, out_dtype="float32"))


def batch(backend: Backend, element: str) -> Finding:
    """One request alone, and padded with NaN on either side of a longer stranger."""
    request, padding = _requests(1, TOKENS, seed=0), 77
    operands = _requests(3, TOKENS + padding, seed=3)
    for x, own in zip(operands, request, strict=True):
        x[[0, 2]] = np.nan
        x[0, :TOKENS] = x[2, padding:] = own[0]
    starts, lens = np.array([0, 0, padding]), np.array([TOKENS, TOKENS + padding, TOKENS])
    out = _causal(backend, element, *operands, q_starts=starts, kv_starts=starts, q_lens=lens, kv_lens=lens)
    alone = _causal(backend, element, *request)[0]
    return same_bits([(alone, out[0, :TOKENS]), (alone, out[2, padding:])])


def split(backend: Backend, element: str) -> Finding:
    """A prefill against its chunks and single tokens: over all keys, and over a cache trimmed to a window."""
    q, k, v = _requests(1, TOKENS, seed=0)

    def pairs(left: int | None) -> Iterator[tuple[Array, Array]]:
        whole = _causal(backend, element, q, k, v, window=(left, None))
        for begin, end in (0, 333), (333, 1100), (1100, 1101), (TOKENS - 1, TOKENS):
            first = max(0, begin - left) if left else 0
            chunk = q[:, begin:end], k[:, first:end], v[:, first:end]
            options = {"window": (left, None), "kv_positions": np.array([first])}
            yield whole[:, begin:end], _causal(backend, element, *chunk, **options)

    return same_bits([*pairs(None), *pairs(200)])


def layout(backend: Backend, element: str, *, in_pages: bool = False) -> Finding:
    """A dense prefill against one packed call of a chunk, a speculative step and a token, over packed or paged keys."""
    q, k, v = (x[0] for x in _requests(1, TOKENS, seed=0))
    whole = _causal(backend, element, q[None], k[None], v[None])[0]
    begins, ends = np.array([200, 1100, TOKENS - 1]), np.array([333, 1104, TOKENS])
    rows = np.concatenate([np.arange(begin, end) for begin, end in zip(begins, ends, strict=True)])

    def step(keys: Array, **options: Any) -> tuple[Array, Array]:
        offsets = np.cumsum([0, *(ends - begins)])
        return whole[rows], _causal(backend, element, q[rows], k[keys], v[keys], q_offsets=offsets, **options)

    def paged(page: int, split: int) -> tuple[Array, Array]:
        ids = np.random.default_rng(page).permutation(TOKENS // page)
        pool = np.arange(TOKENS).reshape(-1, page)[ids.argsort()]
        return step(pool, page_table=np.tile(ids, (len(ends), 1)), kv_lens=ends, tuning=sb.Tuning(split=split))

    if in_pages:
        return same_bits([paged(1, split=0), paged(16, split=1), paged(16, split=2)])
    packed = np.concatenate([np.arange(end) for end in ends])
    return same_bits(step(packed, kv_offsets=np.cumsum([0, *ends]), tuning=sb.Tuning(split=split)) for split in (1, 2))


def _gradients(backend: Backend, grad: Array, *operands: Array, **options: Any) -> tuple[Array, ...]:
    results = backend.run(sb.attention, *operands, causal=True, return_lse=True, **options)
    return tuple(backend.run(sb.attention_backward, grad, *operands, *results, causal=True, **options)[:3])


def _with_gradient(element: str, count: int, tokens: int, seed: int) -> list[Array]:
    """The gradient of the output, and then q, k and v."""
    return [encode(x, element) for x in (normal(count, tokens, 2, 64, seed=seed + 3), *_requests(count, tokens, seed))]


def accurate_gradients(backend: Backend, element: str) -> Finding:
    operands = _with_gradient(element, 1, 300, seed=0)
    found, exact = _gradients(backend, *operands), reference.attention_backward(*operands, causal=True)
    return within_limits((f"grad_{name}", found[i], exact[i], 4e-3) for i, name in enumerate("qkv"))


def batch_of_gradients(backend: Backend, element: str) -> Finding:
    """One request alone, and packed between two strangers."""
    packed = [x[0] for x in _with_gradient(element, 1, 500, seed=0)]
    offsets = np.array([0, 77, 377, 500])
    found = _gradients(backend, *packed, q_offsets=offsets, kv_offsets=offsets)
    alone = _gradients(backend, *(x[None, 77:377] for x in packed))
    return same_bits((x[77:377], own[0]) for x, own in zip(found, alone, strict=True))
