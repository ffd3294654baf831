"""attention: its accuracy limits, its promises, and inputs that have broken other libraries."""

import itertools
import math
import random

import pytest
import torch

import oracle
import samebits as sb
from support import (
    BF16,
    DENSE_ROW_LAYOUTS,
    E4M3,
    E5M2,
    F16,
    F32,
    FP8,
    LAYOUTS,
    POISON,
    Guarded,
    apply,
    assert_same_bits,
    assert_within,
    bits,
    elements,
    indices,
    laid_out,
    name,
    normal,
    operand,
    part,
    random_operand,
    relative_error,
    seeds,
)

# The types of q, k and v; D; Dv; the type of out. Each is a kernel to compile, so the random tests draw from these.
KINDS = [
    ((BF16,) * 3, 128, 128, BF16),
    ((E4M3,) * 3, 128, 128, BF16),
    ((BF16,) * 3, 64, 64, BF16),
    ((E4M3,) * 3, 64, 64, BF16),
    ((F16,) * 3, 80, 72, F16),
    ((E4M3, E4M3, E5M2), 96, 40, F32),
    ((BF16,) * 3, 33, 127, F32),
    ((E5M2, E4M3, E4M3), 20, 7, E4M3),
]
ALL = slice(None)

both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=name)
both_dims = pytest.mark.parametrize("dim", [64, 128])


def operands(dtype, device, *, batch=1, rows, keys, heads=(4, 2), dim=128):
    q = random_operand((batch, rows, heads[0], dim), dtype, device, 1)
    return q, *(random_operand((batch, keys, heads[1], dim), dtype, device, seed) for seed in (2, 3))


def assert_right(out, lse, q, k, v, out_scale=1.0, **options):
    """A probability is rounded once, and the sum that divides it may be one of rounded probabilities."""
    expected, expected_lse, magnitude = oracle.attention(q, k, v, **options)
    tolerance = {BF16: 2**-7, F16: 2**-10}.get(elements(q).dtype, 2**-3)
    assert_within(out, expected * out_scale, magnitude * (abs(out_scale) * tolerance))
    if lse is not None:
        assert_within(lse, expected_lse, tolerance / 2, "lse")
    if out.dtype not in FP8 and expected.count_nonzero() >= 4096:
        assert relative_error(out, expected * out_scale) <= (4e-2 if elements(q).dtype in FP8 else 4e-3)


def fill_rows(x, kept, pattern):
    """A copy of `x` in which each sequence has this bit pattern outside its slice of `kept`."""
    x = apply(torch.clone, x)
    for sequence, rows in zip(bits(elements(x)), kept, strict=True):
        sequence[: rows.start] = sequence[rows.stop :] = pattern
    return x


# Accuracy


def check_accuracy(device, dtype, dim, keys, mean, raised):
    """4096 outputs. A raised logit is 9 for every query, among logits of unit variance."""
    qk_mean = mean if raised is None else 0
    q, k = normal((1, 1024 // dim, 4, dim), device, 1, qk_mean), normal((1, keys, 1, dim), device, 2, qk_mean)
    if raised is not None:
        place = {"first": 0, "middle": keys // 2 + 37, "last": keys - 1}[raised]
        q[..., 0], k[..., 0], k[:, place] = 8, 0, 0
        k[:, place, :, 0] = 9 * math.sqrt(dim) / 8
    q, k, v = operand(q, dtype), operand(k, dtype), random_operand((1, keys, 1, dim), dtype, device, 3, mean)
    error = relative_error(sb.attention(q, k, v, out_dtype=BF16), oracle.attention(q, k, v)[0])
    assert error <= (4e-3 if dtype not in FP8 else 1.5e-2 if mean == 1 else 3e-2)


every_mean = pytest.mark.parametrize("mean", [0, 1])
every_raised_logit = pytest.mark.parametrize("raised", [None, "first", "middle", "last"])


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (F16, 128), (E4M3, 128), (E4M3, 64)], ids=name)
@pytest.mark.parametrize("keys", [256, 1024, 8192])
@every_mean
@every_raised_logit
def test_accuracy_limit(device, dtype, dim, keys, mean, raised):
    check_accuracy(device, dtype, dim, keys, mean, raised)


@pytest.mark.gpu
@both_widths
@every_mean
@every_raised_logit
def test_accuracy_limit_at_a_million_keys(dtype, mean, raised):
    check_accuracy("cuda", dtype, 128, 2**20, mean, raised)


def test_accuracy_limit_at_a_million_keys_on_the_cpu():
    check_accuracy("cpu", E4M3, 64, 2**20, 1, "first")


@pytest.mark.parametrize("keys", [2**17, 2**20])
def test_fp8_mean_of_a_constant_is_that_constant(device, keys):
    """The tensor core's FP8 accumulator truncates, which a constant of 1 would hide."""
    q, k = (torch.zeros((1, rows, 1, 64), device=device, dtype=E4M3) for rows in (2, keys))
    out = sb.attention(q, k, torch.full_like(k, 1.125))
    assert_same_bits(out, torch.full_like(out, 1.125))


# Random features


class Case:
    """A seeded draw of shapes, masks, lengths and positions."""

    def __init__(self, device, seed):
        self.rng = rng = random.Random(seed)
        types, dim, v_dim, self.out_type = KINDS[seed % len(KINDS)]
        batch, kv_heads, group = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 1, 2, 3, 4, 7, 8])
        rows = rng.choice([1, rng.randint(2, 40), rng.randint(100, 330), 128])
        keys = rng.choice([rows, rng.randint(1, 130), rng.randint(120, 700), rng.randint(1000, 2300), 256])
        self.q = random_operand((batch, rows, kv_heads * group, dim), types[0], device, seed)
        self.k = random_operand((batch, keys, kv_heads, dim), types[1], device, seed + 1000)
        self.v = random_operand((batch, keys, kv_heads, v_dim), types[2], device, seed + 2000)

        def side():
            return rng.choice([None, 0, rng.randint(1, 40), rng.randint(100, 1200)])

        def per_sequence(*choices):
            entries = [rng.choice([rng.randint(*choices[0]), *choices]) for _ in range(batch)]
            entries = [rng.randint(*entry) if isinstance(entry, tuple) else entry for entry in entries]
            return rng.choice([None, indices(entries, device, rng.choice([torch.int32, torch.int64]))])

        self.mask = {
            "causal": rng.random() < 0.5,
            "window": rng.choice([None, (side(), side())]),
            "align": rng.choice(["bottom_right", "bottom_right", "top_left"]),
        }
        self.softmax = {
            "scale": rng.choice([None, None, None, 0.05, 0.0, -0.1]),
            "sinks": rng.choice([None, (2 * normal((kv_heads * group,), device, 4)).to(rng.choice([BF16, F16, F32]))]),
        }
        self.lengths = {
            "q_starts": per_sequence((0, rows // 2), 0),
            "q_lens": per_sequence((0, rows), (1, rows), rows, 0),
            "kv_starts": per_sequence((0, keys // 2), 0),
            "kv_lens": per_sequence((0, keys), (1, keys), keys, 0),
            "kv_positions": per_sequence((0, 5000), 1023, 2**30 + 77),
        }
        self.options = self.mask | self.softmax | self.lengths
        self.queries, self.keys = (
            [oracle.real_rows(self.lengths[f"{x}_starts"], self.lengths[f"{x}_lens"], b, size) for b in range(batch)]
            for x, size in (("q", rows), ("kv", keys))
        )
        print(f"{types=} out={self.out_type} q={list(self.q.shape)} v={list(self.v.shape)} {self.options}")

    def run(self, q=None, k=None, v=None, **changes):
        q, k, v = (mine if given is None else given for given, mine in ((q, self.q), (k, self.k), (v, self.v)))
        return sb.attention(q, k, v, **{"out_dtype": self.out_type, "return_lse": True} | self.options | changes)


@seeds(cpu=48, gpu=160, sanitize=16)
def test_random_features(device, seed):
    case = Case(device, seed)
    out_scale = case.rng.choice([1.0, 0.75, -3.0])
    given_scale = case.rng.choice([out_scale, torch.tensor([out_scale], device=device)])
    out = Guarded((*case.q.shape[:3], case.v.shape[3]), case.out_type, device, case.rng.choice(DENSE_ROW_LAYOUTS))
    print(f"out_scale={given_scale} out strides {out.tensor.stride()} offset {out.tensor.storage_offset()}")

    _, lse, amax = case.run(out=out.tensor, out_scale=given_scale, return_amax=True)
    assert_right(out.tensor, lse, case.q, case.k, case.v, out_scale, **case.options)
    out.assert_guards_intact()
    largest = out.tensor.double().abs().max() / abs(out_scale)
    info = torch.finfo(case.out_type)
    assert_within(amax, largest, 2 * info.eps * (largest + info.smallest_normal), "amax")


@seeds(cpu=32, gpu=96, sanitize=8)
def test_layout_padding_and_tuning_change_no_bit(device, seed):
    case = Case(device, seed + 500)
    layouts = [case.rng.choice(LAYOUTS) for _ in "qkv"]
    print(f"{layouts=}")
    expected = case.run()

    assert_same_bits(case.run(return_lse=False), expected[0], "without lse")
    assert_same_bits(case.run(*map(laid_out, (case.q, case.k, case.v), layouts)), expected, "other layouts")
    poisoned = map(fill_rows, (case.q, case.k, case.v), (case.queries, case.keys, case.keys), [POISON] * 3)
    assert_same_bits(case.run(*poisoned), expected, "NaN in the padding")
    for cluster, max_sms in [(1, 0), (2, 0), (1, 1), (2, 2)] if device == "cuda" else []:
        tuning = sb.Tuning(cluster=cluster, max_sms=max_sms)
        assert_same_bits(case.run(tuning=tuning, max_q_len=case.q.shape[1]), expected, str(tuning))


@seeds(cpu=32, gpu=96)
def test_a_sequence_has_the_same_bits_alone(device, seed):
    """Without its neighbours, its padding, and the other heads."""
    case = Case(device, seed + 1000)
    out, lse = case.run()
    head = case.rng.randrange(case.q.shape[2])
    kv_head = head // (case.q.shape[2] // case.k.shape[2])
    for b, (queries, keys) in enumerate(zip(case.queries, case.keys, strict=True)):
        one = slice(b, b + 1)
        for heads, kv_heads in [(ALL, ALL), (slice(head, head + 1), slice(kv_head, kv_head + 1))]:
            changes = dict.fromkeys(case.lengths)
            if (positions := case.lengths["kv_positions"]) is not None:
                changes["kv_positions"] = positions[one]
            if (sinks := case.softmax["sinks"]) is not None:
                changes["sinks"] = sinks[heads]
            k, v = (part(x, one, keys, kv_heads) for x in (case.k, case.v))
            alone = case.run(part(case.q, one, queries, heads), k, v, **changes)
            assert_same_bits(alone, (out[one, queries, heads], lse[one, queries, heads]), f"sequence {b}, {heads=}")


@seeds(cpu=32, gpu=96)
def test_a_query_sees_exactly_its_keys(device, seed):
    """With equal logits and values of 0 or 1 nothing is rounded, so one key too many or too few shows."""
    case = Case(device, seed + 1500)
    dtype = elements(case.q).dtype if elements(case.q).dtype not in FP8 else E4M3
    q, k = (torch.zeros(x.shape, dtype=dtype, device=device) for x in (case.q, case.k))
    v = (normal(case.v.shape, device, seed) > 0).to(dtype)
    out, lse = case.run(q, k, v, sinks=None, out_dtype=F32)
    expected, expected_lse, _ = oracle.attention(q, k, v, **case.options | {"sinks": None})
    assert_within(out, expected, 1e-4)
    assert_within(lse, expected_lse, 1e-4, "lse")


# Split invariance


@both_widths
@both_dims
@pytest.mark.parametrize("left", [None, 127, 1100])
def test_prefill_equals_chunks_equals_decode(device, dtype, dim, left):
    length = 2200 if device == "cuda" else 1300
    q, k, v = operands(dtype, device, rows=length, keys=length, heads=(2, 1), dim=dim)
    options = {"causal": True, "window": (left, None), "sinks": normal((2,), device, 4), "return_lse": True}
    out, lse = sb.attention(q, k, v, **options)
    assert_right(out, lse, q, k, v, causal=True, window=(left, None), sinks=options["sinks"])

    chunks = itertools.pairwise([0, 1, 100, 128, 515, 1023, 1025, length])
    steps = [(row, row + 1) for row in (0, 63, 127, 128, 129, 511, 512, 1023, 1024, 1151, 1227, 1228, length - 1)]
    for begin, end in [*chunks, *steps]:
        rows = slice(begin, end)
        new, expected = part(q, ALL, rows), (out[:, rows], lse[:, rows])
        in_cache = sb.attention(new, k, v, kv_lens=indices([end], device), **options)
        assert_same_bits(in_cache, expected, f"{rows=} in a longer cache")
        first = 0 if left is None else max(begin - left, 0)
        trimmed = (part(x, ALL, slice(first, end)) for x in (k, v))
        in_window = sb.attention(new, *trimmed, kv_positions=indices([first], device), **options)
        assert_same_bits(in_window, expected, f"{rows=} in a cache trimmed to {first}")


@pytest.mark.gpu
@both_widths
@pytest.mark.parametrize("causal", [False, True])
def test_many_waves_of_tiles(dtype, causal):
    q, k, v = operands(dtype, "cuda", batch=3, rows=2100, keys=2100, heads=(12, 4))
    out = sb.attention(q, k, v, causal=causal)
    assert_right(out, None, q, k, v, causal=causal)
    for cluster in (1, 2):
        assert_same_bits(sb.attention(q, k, v, causal=causal, tuning=sb.Tuning(cluster=cluster)), out, f"{cluster=}")


# Outputs


@both_widths
@pytest.mark.parametrize("out_type", [BF16, F16, E4M3, E5M2], ids=name)
def test_narrow_outputs_are_the_fp32_one_rounded_and_fp8_saturates(device, dtype, out_type):
    q, k, v = operands(dtype, device, rows=70, keys=70, dim=64)
    out_scale = 2.0 ** (16 if out_type == E5M2 else 9)
    wide, amax = sb.attention(q, k, v, causal=True, out_dtype=F32, return_amax=True)
    assert_same_bits(amax, wide.abs().max(), "amax")
    limit = torch.finfo(out_type).max
    assert out_type not in FP8 or amax * out_scale > limit
    narrow = sb.attention(q, k, v, causal=True, out_dtype=out_type, out_scale=out_scale, return_amax=True)
    assert_same_bits(narrow, ((wide * out_scale).clamp(-limit, limit).to(out_type), amax))


@pytest.mark.parametrize(("dtype", "default"), [(BF16, BF16), (F16, F16), (E4M3, BF16)], ids=name)
def test_default_output_type(device, dtype, default):
    assert sb.attention(*operands(dtype, device, rows=3, keys=5)).dtype == default


# Inputs that have broken other libraries


@both_widths
def test_each_sequence_and_head_reads_its_own_values(device, dtype):
    q, k, _ = operands(dtype, device, batch=3, rows=150, keys=200, heads=(4, 4))
    constants = torch.arange(1.0, 13.0, device=device).view(3, 1, 4, 1)
    q_lens = indices([150, 1, 77], device)
    v = constants.expand(k.shape).to(dtype)
    out = sb.attention(q, k, v, scale=0.0, q_lens=q_lens, kv_lens=indices([3, 200, 129], device))
    real = (torch.arange(150, device=device) < q_lens[:, None]).view(3, 150, 1, 1)
    assert_same_bits(out, (constants * real).expand(out.shape).to(BF16))


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize("left", [None, 20])
def test_nan_in_unused_cache_slots_and_left_of_the_window(device, dtype, left):
    lengths, rows = [32, 64, 96, 48], 3
    q, k, v = operands(dtype, device, batch=4, rows=rows, keys=128)
    used = [slice(0 if left is None else length - rows - left, length) for length in lengths]
    options = {"causal": True, "window": (left, None), "kv_lens": indices(lengths, device), "return_lse": True}
    poisoned, zeroed = (sb.attention(q, fill_rows(k, used, x), fill_rows(v, used, x), **options) for x in (POISON, 0))
    assert_same_bits(poisoned, zeroed)


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize(("q_lens", "kv_lens"), [([0, 1, 0, 1], [0, 3, 0, 5]), ([0] * 4, [0] * 4)], ids=["some", "all"])
def test_empty_sequences(device, dtype, q_lens, kv_lens):
    q, k, v = operands(dtype, device, batch=4, rows=1, keys=5, heads=(9, 3))
    lengths = {"q_lens": indices(q_lens, device), "kv_lens": indices(kv_lens, device)}
    assert_right(*sb.attention(q, k, v, return_lse=True, **lengths), q, k, v, **lengths)


@both_widths
@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_tensors(device, dtype, batch, rows, keys):
    q, k, v = operands(dtype, device, batch=batch, rows=rows, keys=keys)
    zeros = torch.zeros(batch, rows, 4, 128, dtype=BF16)
    expected = zeros, torch.full((batch, rows, 4), -math.inf), torch.zeros(())
    assert_same_bits(sb.attention(q, k, v, return_lse=True, return_amax=True), expected)


@both_widths
@pytest.mark.parametrize("has_sinks", [False, True])
def test_rows_before_the_first_key(device, dtype, has_sinks):
    q, k, v = operands(dtype, device, rows=5, keys=2)
    sinks = normal((4,), device, 4) if has_sinks else None
    out, lse = sb.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    assert_same_bits(out[:, :3], torch.zeros_like(out[:, :3]))
    assert_right(out, lse, q, k, v, causal=True, sinks=sinks)


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize("dim", [72, 80])
def test_short_heads_stay_out_of_the_next_head(device, dtype, dim):
    q, k, v = operands(dtype, device, rows=257, keys=257, heads=(16, 16), dim=dim)
    out = Guarded(q.shape, BF16, device)
    sb.attention(q, k, v, out=out.tensor)
    assert_right(out.tensor, None, q, k, v)
    out.assert_guards_intact()
    for x in (q, k, v):
        bits(elements(x))[:, :, 1::2] = POISON
    assert_same_bits(sb.attention(q, k, v)[:, :, ::2], out.tensor[:, :, ::2])


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=name)
def test_lengths_outside_the_tensors_are_clamped(device, dtype, index_type):
    low, high = torch.iinfo(index_type).min, torch.iinfo(index_type).max
    q, k, v = (laid_out(x, "dense") for x in operands(dtype, device, batch=6, rows=40, keys=150))
    wild = {
        "q_starts": [0, -1, low, 5, high, 39],
        "q_lens": [high, 41, 7, low, 3, high],
        "kv_starts": [low, 149, -7, 0, 0, high],
        "kv_lens": [151, high, high // 2 + 6, 9, -1, 4],
        "kv_positions": [high, low, -1, 0, high, -1025],
    }
    options = {key: indices(entries, device, index_type) for key, entries in wild.items()}
    out = Guarded(q.shape, BF16, device)
    _, lse = sb.attention(q, k, v, causal=True, window=(2**62, None), return_lse=True, out=out.tensor, **options)
    assert_right(out.tensor, lse, q, k, v, causal=True, **options)
    out.assert_guards_intact()


@both_widths
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_stride_zero(device, dtype, axis):
    inputs = operands(dtype, device, batch=2, rows=70, keys=140)
    repeated = [apply(lambda x: x.narrow(axis, 0, 1).expand(x.shape), x) for x in inputs]
    lens = indices([133], device).expand(2)
    expected = sb.attention(*(laid_out(x, "dense") for x in repeated), kv_lens=lens.contiguous())
    assert_same_bits(sb.attention(*repeated, kv_lens=lens), expected)


@both_widths
def test_huge_logits_pick_one_key(device, dtype):
    """Every tile raises the maximum by far more than exp can span, in either direction."""
    keys = 1300
    v = random_operand((1, keys, 1, 64), dtype, device, 3)
    k = torch.zeros(1, keys, 1, 64, device=device)
    k[0, :, 0, 0], k[0, :, 0, 1] = (torch.arange(keys, device=device) // size % 16 for size in (128, 8))
    k[0, :, 0, 2] = torch.arange(keys, device=device) % 8
    q = torch.zeros(1, 2, 1, 64, device=device)
    q[0, :, 0, :3] = torch.tensor([[128.0, 8.0, 1.0], [-128.0, -8.0, -1.0]], device=device)
    out = sb.attention(q.to(dtype), k.to(dtype), v, scale=64.0)
    expected = oracle.values(v)[:, [-1, 0]]
    assert_within(out, expected, 2e-2 * expected.abs())


def test_strides_of_2_to_the_30(device):
    memory = torch.empty(2**31 + 2**16, dtype=BF16, device=device)
    inputs = operands(BF16, device, batch=3, rows=3, keys=3, heads=(3, 3), dim=64)
    expected = sb.attention(*inputs)
    for strides in [(2**30, 192, 64, 1), (192, 2**30, 64, 1), (192, 64, 2**30, 1)]:
        *far, out = (memory.as_strided(expected.shape, strides, 1024 * place) for place in range(4))
        far = [target.copy_(x) for target, x in zip(far, inputs, strict=True)]
        assert_same_bits(sb.attention(*far, out=out.fill_(torch.nan)), expected, f"{strides=}")
