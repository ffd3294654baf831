"""The sampler: which tokens it keeps, how often it draws each, and what a draw depends on."""

import math

import pytest
import torch

import samebits as sb
from row_support import cases, replayed, rows_of
from samebits import reference
from support import BF16, F16, F32, assert_same_bits, name, normal

INF, NAN = math.inf, math.nan
FILTERS = [
    {},
    {"temperature": 0.6, "top_k": 20},
    {"top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 300, "top_p": 0.7, "min_p": 0.02},
]


def draws(row, count, seeds=7, **options):
    """Tokens from one row, at positions 0, 1, 2, …"""
    return sb.sample(row.expand(count, -1), seeds, torch.arange(count, device=row.device), **options)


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


def test_the_generator_here_gives_philoxs_published_answers():
    assert philox((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    key, counter = (0xA4093822, 0x299F31D0), (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    assert philox(key, counter) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@cases(
    "length,dtype",
    [(1, F32), (40, BF16, "sanitize"), (4099, F16), (50257, BF16, "sanitize"), (151936, BF16), (2**20, F32)],
)
def test_a_draw_inverts_the_filtered_distribution(device, length, dtype):
    row = (normal((length,), device, 0) * 3).to(dtype)
    count = 1 if (device, length) == ("cpu", 2**20) else 4
    seeds, positions = [-5, 2**40 + 1, 0, 3][:count], [2**33, 0, -1, 3][:count]
    keys = torch.tensor([seeds, positions], device=device)
    for options in FILTERS if length < 2**20 else FILTERS[2::2]:
        tokens, logprobs = replayed(sb.sample, row.expand(count, -1), *keys, return_logprobs=True, **options)
        probabilities = reference.distribution(row, **options)
        ends = probabilities.cumsum(0)
        for token, *key in zip(tokens, seeds, positions, strict=True):
            assert probabilities[token] > 0, options
            assert ends[token] - probabilities[token] - 3e-6 < uniform(*key) < ends[token] + 3e-6, options
        temperature = options.get("temperature", 1.0)
        scored = sb.log_softmax(row.expand(count, -1), temperature=temperature, index=tokens, out_dtype=F32)
        assert_same_bits(logprobs, scored, f"{options}")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.sanitize), F32], ids=name)
@pytest.mark.parametrize(
    "options", [{"top_p": 0.6}, {"top_p": 0.999999}, {"top_k": 50}, {"top_k": 200, "top_p": 0.9}], ids=str
)
def test_rows_that_strain_the_gpus_short_ways(dtype, options):
    x = normal((6, 32000), "cuda", 0)
    x[0] = x[0].round()  # more ties than a list holds
    x[1] *= 0.1  # a long list where top-p cuts
    x[2] = x[2] * 0.1 - 23  # a cut below the histogram
    x[2, 77] = 0
    x[3] = x[3].sort().values  # all winners in one span
    x[4, 20:] = -INF  # fewer tokens than top-k
    x[5] *= 30
    rows = x.to(dtype).repeat(8, 1)
    assert (replayed(sb.sample, rows, torch.arange(len(rows), device="cuda"), 0, **options) >= 0).all()


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("varying", ["positions", "seeds"])
def test_frequencies_pass_a_chi_squared_test(device, options, varying):
    row, count = normal((40,), device, 1).to(BF16), 1_000_000 if device == "cuda" else 40_000
    row[::7] = -INF
    keys = torch.arange(count, device=device), 11
    tokens = sb.sample(row.expand(count, -1), *(keys if varying == "seeds" else keys[::-1]), **options)
    seen, expected = tokens.bincount(minlength=40).double(), reference.distribution(row, **options) * count
    assert not seen[expected == 0].any()
    seen, expected = seen[expected > 0], expected[expected > 0]
    statistic = ((seen - expected).square() / expected).sum().cpu()
    assert 1e-4 < torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2) < 1 - 1e-4


def test_successive_draws_are_independent():
    pairs = draws(torch.zeros(8), 64_000).view(-1, 2)
    seen = (pairs[:, 0] * 8 + pairs[:, 1]).bincount()
    assert 1e-4 < torch.special.gammaincc(torch.tensor(63 / 2), ((seen - 500).square() / 500).sum() / 2) < 1 - 1e-4


@cases("length,dtype", [(40, BF16), (4099, F16, "sanitize"), (20000, F32, "sanitize")])
def test_filters_cut_ties_at_the_lowest_indices(device, length, dtype):
    row = torch.full((length,), -INF, dtype=dtype, device=device)
    places = [length * eighth // 8 + 1 for eighth in range(8)]
    row[places] = -2.5
    for options, kept in [
        ({}, 8),
        ({"top_k": 3}, 3),
        ({"top_k": 20}, 8),
        ({"top_k": 2**40}, 8),
        ({"top_p": 0.5}, 4),
        ({"top_p": 0.51}, 5),
        ({"top_p": 0.0}, 1),
        ({"top_k": 6, "top_p": 0.5}, 3),
        ({"top_k": 6, "top_p": 0.99}, 6),
        ({"min_p": 1.0}, 8),
        ({"temperature": 0.0}, 1),
    ]:
        assert draws(row, 64, **options).unique().tolist() == places[:kept], options


def test_top_p_comes_after_top_k_and_before_min_p(device):
    """Of the two tokens that min-p or top-k leaves, the first has 62%."""
    row = torch.tensor([0.4, 0.25, 0.15, 0.1, 0.1], device=device).log()
    assert draws(row, 200, top_p=0.6, min_p=0.5).unique().tolist() == [0, 1]
    assert draws(row, 200, top_p=0.6, top_k=2).unique().tolist() == [0]


@pytest.mark.parametrize("length", [40, 50257])
def test_each_row_has_its_own_options(device, length):
    table = [(1.0, 0, 1.0, 0.0), (0.0, 5, 0.5, 0.5), (0.7, 9, 1.0, 0.0), (1.3, 0, 0.8, 0.0), (2.0, 30, 0.9, 0.1)] * 2
    names = ("temperature", "top_k", "top_p", "min_p")
    options = {key: torch.tensor(column, device=device) for key, *column in zip(names, *table, strict=True)}
    x, seeds = normal((len(table), length), device, 0).to(BF16), torch.arange(len(table), device=device).int()
    together = replayed(sb.sample, x, seeds, seeds + 5, return_logprobs=True, **options)
    for row, own in enumerate(table):
        alone = sb.sample(x[row], row, row + 5, return_logprobs=True, **dict(zip(names, own, strict=True)))
        assert_same_bits(alone, rows_of(together, row), f"{own}")
    assert together[0][1] == x[1].cpu().argmax()


@cases("length,dtype", [(40, BF16), (151936, BF16, "sanitize")])
def test_rows_without_a_distribution_give_minus_one(device, length, dtype):
    x = normal((9, length), device, 0).to(dtype)
    x[0, -1], x[1, 3], x[2], x[8, :-1] = NAN, INF, -INF, -INF
    temperature, top_p, min_p = torch.full((3, 9), 0.5, device=device)
    temperature[3], temperature[4], top_p[5], top_p[6], min_p[7] = -1, NAN, 1.5, NAN, -0.1
    options = {"temperature": temperature, "top_k": 5, "top_p": top_p, "min_p": min_p, "return_logprobs": True}
    tokens, logprobs = replayed(sb.sample, x, 0, 0, **options)
    assert tokens.tolist() == [-1] * 8 + [length - 1]
    assert logprobs[:8].isnan().all()
    assert logprobs[8] == 0
    assert sb.sample(x[:3], 0, 0, temperature=0, index_dtype=torch.int32).tolist() == [-1] * 3


def test_a_negative_top_k_is_no_filter(device):
    row = normal((500,), device, 1)
    assert_same_bits(draws(row, 64, top_k=-1), draws(row, 64))


@pytest.mark.parametrize("seed", [2**63, 2**64 - 1])
def test_a_seed_is_its_64_bits(device, seed):
    row = normal((500,), device, 1)
    expected = draws(row, 64, seeds=seed - 2**64)
    assert_same_bits(draws(row, 64, seeds=seed), expected)
    assert_same_bits(draws(row, 64, seeds=torch.tensor([seed], dtype=torch.uint64, device=device)), expected)
    assert_same_bits(torch.compile(draws, fullgraph=True, backend="eager")(row, 64, seeds=seed), expected)
