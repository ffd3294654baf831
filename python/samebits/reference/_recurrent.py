"""Gated DeltaNet and its convolution, a token at a time. Each returns its output, the new state and any snapshots."""

from collections.abc import Callable
from typing import Any

from samebits.reference import _rows
from samebits.reference._arrays import Array, namespace
from samebits.reference._attention import sequences
from samebits.reference._quantize import values


def gdn_decode(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, *, a_log: Array = None, dt_bias: Array = None,
    l2norm: bool = True, scale: float | None = None, **options: Any,
) -> tuple[Array, ...]:  # fmt: skip
    xp, (q, k, v, g, beta) = namespace(q), map(values, (q, k, v, g, beta))
    if a_log is not None:
        g, beta = -xp.exp(values(a_log)) * _rows.softplus(g + values(dt_bias)), _rows.sigmoid(beta)
    if l2norm:
        q, k = (x / ((x * x).sum(-1)[..., None] + 1e-6) ** 0.5 for x in (q, k))
    heads = xp.arange(v.shape[-2], device=v.device) // (v.shape[-2] // k.shape[-2])
    q, k = q[..., heads, :] * (q.shape[-1] ** -0.5 if scale is None else scale), k[..., heads, :]

    def step(state: Array, v: Array, q: Array, k: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
        state = state * decay[:, None, None]
        state = state + beta[:, None, None] * (v[..., None] - state @ k[..., None]) * k[:, None]
        return (state @ q[..., None])[..., 0], state

    return _recurrence(step, (v, q, k, xp.exp(g), beta), values(state), **options)


gdn_prefill = gdn_decode


def causal_conv1d(
    x: Array, weight: Array, state: Array, *, bias: Array = None, activation: str | None = None, **options: Any
) -> tuple[Array, ...]:
    weight, bias = values(weight), 0 if bias is None else values(bias)

    def step(history: Array, x: Array) -> tuple[Array, Array]:
        window = namespace(x).concatenate([history, x[:, None]], -1)
        out = (window[:, -weight.shape[1] :] * weight).sum(-1) + bias
        return _rows.activation(out, activation) if activation else out, window[:, 1:]

    return _recurrence(step, (values(x),), values(state), **options)


def _recurrence(
    step: Callable[..., tuple[Array, Array]], inputs: tuple[Array, ...], state: Array, *, offsets: Array = None,
    slots: Array = None, has_state: Array = None, snapshots: Array = None, snapshot_slots: Array = None,
    update_state: bool = True,
) -> tuple[Array, ...]:  # fmt: skip
    """Runs `output, state = step(state, *token)` through each sequence. The output has the first input's shape."""
    xp, pool, saved = namespace(state), list(state), None if snapshots is None else values(snapshots) * 1  # a copy
    out = xp.zeros_like(inputs[0])
    for b, rows in enumerate(sequences(out.shape[: 2 if offsets is None else 1], offsets)):
        slot, outputs = b if slots is None else int(slots[b]), []
        if not (0 <= slot < len(pool) and len(out[rows])):
            continue
        current = state[slot] if has_state is None or has_state[b] else xp.zeros_like(state[slot])
        for t, token in enumerate(zip(*(x[rows] for x in inputs), strict=True)):
            output, current = step(current, *token)
            outputs.append(output)
            if saved is not None and t < saved.shape[1]:
                saved[b, t] = current
            if snapshot_slots is not None and t < snapshot_slots.shape[1] and 0 <= snapshot_slots[b, t] < len(pool):
                pool[snapshot_slots[b, t]] = current
        out[rows], pool[slot] = xp.stack(outputs), current if update_state else pool[slot]
    return (out, xp.stack(pool)) if saved is None else (out, xp.stack(pool), saved)
