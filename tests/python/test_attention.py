"""attention against FP64 and the CPU's bits, over random features, and what it returns."""

from dataclasses import replace

import pytest
import torch

import samebits as sb
from attention_support import KINDS, KV_FORMS, Q_FORMS, Batch, assert_right, operands
from samebits import reference
from support import (
    BF16,
    DENSE_ROW_LAYOUTS,
    E4M3,
    E5M2,
    F16,
    F32,
    FP8,
    Guarded,
    assert_same_bits,
    assert_within,
    elements,
    name,
    normal,
    random_operand,
    seeds,
)

# Random features


@seeds(cpu=2 * len(KINDS), gpu=6 * len(KINDS), sanitize=6)
def test_random_features(device, seed):
    batch = Batch.random(device, seed)
    rng, kind = batch.rng, batch.kind
    call = batch.call(rng.choice(Q_FORMS), rng.choice([*KV_FORMS, "dense", "packed"]), strided=True)
    out_scale = rng.choice([1.0, 0.75, -3.0])
    given_scale = rng.choice([out_scale, torch.tensor([out_scale], device=device)])
    guarded = Guarded((*call.arguments["q"].shape[:-1], kind.v_dim), kind.out, device, rng.choice(DENSE_ROW_LAYOUTS))
    print(f"out_scale={given_scale} out strides {guarded.tensor.stride()} offset {guarded.tensor.storage_offset()}")

    out, lse, amax = call.run(out=guarded.tensor, out_scale=given_scale, return_amax=True)
    batch.assert_right(out, lse, out_scale)
    call.assert_replayable((out, lse, amax), out_scale=given_scale, return_amax=True)
    guarded.assert_guards_intact()
    largest = out.double().abs().max() / abs(out_scale)
    info = torch.finfo(kind.out)
    assert_within(amax, largest, 2 * info.eps * (largest + info.smallest_normal), "amax")


@seeds(cpu=30, gpu=90)
def test_a_query_sees_exactly_its_keys(device, seed):
    """With equal logits and values of 0 or 1 nothing is rounded, so one key too many or too few shows."""
    batch = Batch.random(device, seed + 2500, [kind for kind in KINDS if kind.out == F32], sinks=None)
    q, k = (torch.zeros_like(elements(x)) for x in (batch.q, batch.k))
    batch = replace(batch, q=q, k=k, v=(normal(batch.v.shape, device, seed) > 0).to(batch.kind.types[2]))
    forms, split = (batch.rng.choice(Q_FORMS), batch.rng.choice(KV_FORMS)), batch.rng.randint(0, 2)
    out, lse = batch.run(*forms, tuning=sb.Tuning(split=split))
    expected, expected_lse = reference.attention(**batch.as_packed(), return_lse=True)
    assert_within(out, expected, 1e-4, f"out, {split=}")
    assert_within(lse, expected_lse, 1e-4, "lse")


# Scales and the cap


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1, 1), (1, 1, -1, 1)], ids=str)
def test_every_shape_of_per_head_scales(device, shape):
    """One scale is zero and one negative, among heads that share their keys."""
    scales = [[0.01, -0.02, 0.0, 0.015], [-0.01, 0.005], [3.0, -0.5]]
    q, k, v = (
        sb.Quantized(x.data, torch.tensor(entries, device=device).view(shape), "fp8_tensor")
        for x, entries in zip(operands(E4M3, device, batch=2, rows=9, keys=200), scales, strict=True)
    )
    assert_right(*sb.attention(q, k, v, causal=True, return_lse=True), q, k, v, causal=True)


def test_softcap_bounds_huge_logits_and_spares_sinks(device):
    q, k, v = operands(BF16, device, rows=20, keys=1100)
    options = {"scale": -1e4, "softcap": 2.0, "sinks": torch.tensor([9.0, -9.0, 0.0, 30.0], device=device)}
    q, k = q.sign(), k.sign()  # whole scores, so that none lies on the steep part of the curve
    assert_right(*sb.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


# Outputs


@pytest.mark.parametrize(("dtype", "out_type"), [(BF16, BF16), (BF16, E5M2), (E4M3, F16), (E4M3, E4M3)], ids=name)
def test_narrow_outputs_are_the_fp32_one_rounded_and_fp8_saturates(device, dtype, out_type):
    q, k, v = operands(dtype, device, rows=70, keys=70, dim=64)
    out_scale = 2.0 ** (16 if out_type == E5M2 else 9)
    wide, amax = sb.attention(q, k, v, causal=True, out_dtype=F32, return_amax=True)
    assert_same_bits(amax, wide.abs().max(), "amax")
    limit = torch.finfo(out_type).max
    assert out_type not in FP8 or amax * out_scale > limit
    narrow = sb.attention(q, k, v, causal=True, out_dtype=out_type, out_scale=out_scale, return_amax=True)
    assert_same_bits(narrow, ((wide * out_scale).clamp(-limit, limit).to(out_type), amax))


@pytest.mark.parametrize(
    ("q_type", "kv_type", "default"),
    [(BF16, BF16, BF16), (F16, F16, F16), (E4M3, E4M3, BF16), (F16, E4M3, F16)],
    ids=name,
)
def test_default_output_type(q_type, kv_type, default):
    q, kv = (random_operand((1, 3, 2, 8), dtype, "cpu", 1) for dtype in (q_type, kv_type))
    assert sb.attention(q, kv, kv).dtype == default
