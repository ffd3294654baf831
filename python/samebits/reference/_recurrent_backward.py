"""The gradients of Gated DeltaNet and its convolution, written out. Autograd would keep a state for every token."""

from collections.abc import Iterator
from typing import Any

from samebits.reference import _rows
from samebits.reference._arrays import Array, namespace
from samebits.reference._attention import sequences
from samebits.reference._quantize import values

_SEGMENT = 128  # tokens whose states are held at once


def gdn_backward(
    grad: Array, q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, *, a_log: Array = None,
    dt_bias: Array = None, l2norm: bool = True, scale: float | None = None, **options: Any,
) -> tuple[Array, ...]:  # fmt: skip
    xp, (grad, q, k, v, g, beta) = namespace(q), map(values, (grad, q, k, v, g, beta))
    if a_log is not None:
        rate, shifted = -xp.exp(values(a_log)), g + values(dt_bias)
        g, beta = rate * _rows.softplus(shifted), _rows.sigmoid(beta)
    norms = [((x * x).sum(-1)[..., None] + 1e-6) ** 0.5 if l2norm else 1 for x in (q, k)]
    q, k = q / norms[0], k / norms[1]
    heads = xp.arange(v.shape[-2], device=v.device) // (v.shape[-2] // k.shape[-2])
    inputs = q[..., heads, :], k[..., heads, :], v, xp.exp(g), beta
    grad = grad * (q.shape[-1] ** -0.5 if scale is None else scale)

    dq, dk, dv, dg, d_beta = found = [xp.zeros_like(x) for x in inputs]
    for rows, start in _starts(g.shape[:-1], values(state), **options):
        _delta_rule(start, grad[rows], [x[rows] for x in inputs], [x[rows] for x in found])

    def through_norm(d: Array, x: Array, norm: Array) -> Array:
        d = d.reshape(*x.shape[:-1], v.shape[-2] // x.shape[-2], x.shape[-1]).sum(-2)
        return (d - x * (d * x).sum(-1)[..., None]) / norm if l2norm else d

    dq, dk = through_norm(dq, q, norms[0]), through_norm(dk, k, norms[1])
    if a_log is None:
        return dq, dk, dv, dg, d_beta
    d_raw = dg * rate * _rows.sigmoid(shifted)
    return dq, dk, dv, d_raw, d_beta * beta * (1 - beta), *(x.reshape(-1, len(rate)).sum(0) for x in (dg * g, d_raw))


def _delta_rule(start: Array, grad: Array, inputs: list[Array], found: list[Array]) -> None:
    """Fills `found` for one sequence. Its fourth input is the decay, and its fourth gradient that of the log."""
    (q, k, v, decay, beta), (dq, dk, dv, dg, d_beta) = inputs, found

    def step(state: Array, t: int) -> tuple[Array, Array, Array]:
        decayed = state * decay[t][:, None, None]
        error = v[t] - (decayed * k[t][:, None]).sum(-1)
        return decayed, error, decayed + (beta[t][:, None] * error)[..., None] * k[t][:, None]

    starts, state = [], start
    for t in range(len(q)):
        starts += [state] * (t % _SEGMENT == 0)
        state = step(state, t)[-1]
    d_state = namespace(start).zeros_like(start)
    for first in reversed(range(0, len(q), _SEGMENT)):
        steps = [step(starts.pop(), first)]
        for t in range(first + 1, min(first + _SEGMENT, len(q))):
            steps.append(step(steps[-1][-1], t))
        for t, (decayed, error, state) in reversed(list(enumerate(steps, first))):
            dq[t] = (grad[t][..., None] * state).sum(-2)
            d_state = d_state + grad[t][..., None] * q[t][:, None]
            d_correction = (d_state * k[t][:, None]).sum(-1)
            dv[t], d_beta[t] = beta[t][:, None] * d_correction, (d_correction * error).sum(-1)
            dk[t] = beta[t][:, None] * (error[..., None] * d_state - d_correction[..., None] * decayed).sum(-2)
            d_state = d_state - dv[t][..., None] * k[t][:, None]
            dg[t] = (d_state * decayed).sum((-2, -1))
            d_state = d_state * decay[t][:, None, None]


def causal_conv1d_backward(
    grad: Array, x: Array, weight: Array, state: Array, *, bias: Array = None, activation: str | None = None,
    **options: Any,
) -> tuple[Array, ...]:  # fmt: skip
    xp, (grad, x, weight), width = namespace(x), map(values, (grad, x, weight)), weight.shape[1]
    dx, d_weight, d_bias = xp.zeros_like(x), xp.zeros_like(weight), xp.zeros_like(weight[:, 0])
    for rows, history in _starts(x.shape[:-1], values(state), **options):
        dz, inputs = grad[rows], xp.concatenate([history.T[1 - width :], x[rows]])
        taps = [slice(i, i + len(dz)) for i in range(width)]
        if activation:
            z = sum(inputs[tap] * weight[:, i] for i, tap in enumerate(taps)) + (0 if bias is None else values(bias))
            dz = dz * _rows.sigmoid(z) * (1 + z * _rows.sigmoid(-z))
        d_inputs = xp.zeros_like(inputs)
        for i, tap in enumerate(taps):
            d_inputs[tap] += dz * weight[:, i]
            d_weight[:, i] += (dz * inputs[tap]).sum(0)
        dx[rows], d_bias = d_inputs[width - 1 :], d_bias + dz.sum(0)
    return (dx, d_weight) if bias is None else (dx, d_weight, d_bias)


def _starts(
    tokens: tuple[int, ...], state: Array, *, offsets: Array = None, slots: Array = None, has_state: Array = None
) -> Iterator[tuple[Array, Array]]:
    """The rows and the first state of each sequence that is not padding."""
    for b, rows in enumerate(sequences(tokens, offsets)):
        slot = b if slots is None else int(slots[b])
        if 0 <= slot < len(state):
            yield rows, state[slot] if has_state is None or has_state[b] else namespace(state).zeros_like(state[slot])
