"""What attention's tests share: the kinds of kernel, batches that can take any layout, and FP64's verdict."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pytest
import torch

import emulation
import samebits as sb
from samebits import reference
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    FP8,
    LAYOUTS,
    POISON,
    PORTABLE,
    apply,
    assert_same_bits,
    assert_within,
    bits,
    elements,
    laid_out,
    moved,
    name,
    normal,
    on_gpu,
    operand,
    random_operand,
    relative_error,
)


class Kind(NamedTuple):
    """What selects a kernel. Each takes seconds to compile, so tests draw from `KINDS`, and most ask for the LSE."""

    types: tuple  # of q, k and v
    dim: int
    v_dim: int
    out: torch.dtype = BF16
    capped: bool = False

    def __str__(self):
        return name((*self.types, self.dim, self.v_dim, self.out)) + "_capped" * self.capped


KINDS = [
    PLAIN := Kind((BF16,) * 3, 128, 128),
    ALL_FP8 := Kind((E4M3,) * 3, 128, 128),
    FP8_CACHE := Kind((BF16, E4M3, E4M3), 128, 128),
    WIDE := Kind((BF16,) * 3, 256, 256),
    WIDE_FP8 := Kind((E4M3,) * 3, 256, 256),
    CAPPED := Kind((BF16,) * 3, 128, 128, capped=True),
    NARROW := Kind((BF16,) * 3, 64, 64),
    NARROW_FP8 := Kind((E4M3,) * 3, 64, 64),
    Kind((BF16,) * 3, 192, 128),
    Kind((E4M3,) * 3, 192, 128, F32),
    Kind((BF16,) * 3, 80, 80),
    Kind((E4M3,) * 3, 72, 72),
    Kind((F16,) * 3, 80, 72, F16),
    Kind((E4M3, E4M3, E5M2), 96, 40, F32, capped=True),
    Kind((BF16,) * 3, 33, 127, F32),
    RAGGED_FP8 := Kind((E5M2, E4M3, E4M3), 20, 7, E4M3),
    Kind((F16, E5M2, E4M3), 64, 48, F32),
    WIDE_CAPPED_CACHE := Kind((BF16, E4M3, E5M2), 256, 256, capped=True),
    Kind((F16,) * 3, 1, 249, F32),
]
GROUPS = (1, 2, 3, 4, 7, 8, 12, 32)
Q_FORMS = ("dense", "packed")
PAGE_SIZES = (1, 3, 16, 24, 128, 528)
KV_FORMS = ("dense", "packed", *PAGE_SIZES)  # a number is a page size
ALL = slice(None)

both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=name)
main_kinds = pytest.mark.parametrize("kind", [PLAIN, ALL_FP8, FP8_CACHE], ids=str)


def operands(dtype, device, *, batch=1, rows, keys, heads=(4, 2), dim=128):
    q = random_operand((batch, rows, heads[0], dim), dtype, device, 1)
    return q, *(random_operand((batch, keys, heads[1], dim), dtype, device, seed) for seed in (2, 3))


def assert_right(out, lse, q, k, v, out_scale=1.0, **options):
    """A probability is rounded once, and the sum that divides it may be one of rounded probabilities."""
    signed = reference.values(v)
    expected, expected_lse = reference.attention(q, k, signed, return_lse=True, **options)
    magnitude = reference.attention(q, k, signed.abs(), **options)  # rounding errors are proportional to it
    fp8 = elements(q).dtype in FP8
    coarse = elements(v).dtype == BF16 or options.get("softcap")  # the GPU's tanh has 11 good bits
    tolerance = 2**-3 if fp8 else 2**-7 if coarse else 2**-10
    assert_within(out, expected * out_scale, magnitude * (abs(out_scale) * tolerance))
    if lse is not None:
        assert_within(lse, expected_lse, tolerance / 2, "lse")
    if out.dtype not in FP8 and expected.count_nonzero() >= 4096:
        assert relative_error(out, expected * out_scale) <= (4e-2 if fp8 else 4e-3)


def with_head_scales(x, dtype, rng):
    """`x [..., H, D]` in FP8, with scales that differ in size and sign, in one of the shapes that they may have."""
    heads = x.shape[-2]
    factors = torch.tensor([rng.choice([1, 1, -1]) * rng.uniform(1, 4) for _ in range(heads)], device=x.device)
    scales = laid_out(factors * operand(x, dtype).scale, rng.choice(["dense", "stepped"]))
    shaped = rng.choice([scales, scales[:, None], scales[None, :, None]])
    return sb.Quantized((x / scales[:, None]).to(dtype), shaped, "fp8_tensor")


def in_mxfp8(role, x):
    """`role` is "q", "k" or "v"."""
    return sb.quantize(x, "mxfp8", axis=-3 if role == "v" else -1)


def take(x, rows):
    """Some entries along the first axis. PyTorch can't index FP8 everywhere."""
    return apply(lambda data: bits(data)[rows.to(data.device)].view(data.dtype), x)


def rows_at(results, chosen):
    return tuple(take(x, chosen) for x in results)


def spans(begins, lengths):
    """The ranges [begin, begin + length), one after another."""
    begins, lengths = (torch.tensor(list(x), dtype=torch.int64) for x in (begins, lengths))
    return (begins - lengths.cumsum(0) + lengths).repeat_interleave(lengths) + torch.arange(int(lengths.sum()))


def offsets_of(lengths, first=0):
    return list(itertools.accumulate(lengths, initial=first))


def scattered(x, shape, slots, fill):
    """The rows of `x [N, H, D]` at `slots` of a `[*shape, H, D]` that holds the bit pattern `fill` elsewhere."""

    def scatter(data):
        result = bits(data).new_full((math.prod(shape), *data.shape[1:]), fill)
        result[slots.to(data.device)] = bits(data)
        return result.view(data.dtype).view(*shape, *data.shape[1:])

    return apply(scatter, x)


class Placement(NamedTuple):
    """Where the real rows of some sequences lie in a tensor, and the arguments that say so."""

    shape: tuple
    slots: torch.Tensor
    arguments: dict


def place_rows(side, form, lengths, rng):
    """Dense or packed, with or without padding. `side` is "q" or "kv"."""
    starts = rng.choice([None, [rng.choice([0, rng.randint(1, 20)]) for _ in lengths]])
    arguments = {f"{side}_starts": starts, f"{side}_lens": lengths}
    starts = starts or [0] * len(lengths)
    tight = rng.random() < 0.5
    own = [start + length + (0 if tight else rng.randint(0, 9)) for start, length in zip(starts, lengths, strict=True)]
    if form == "dense":
        shape = len(lengths), max(own, default=0)
        offsets = offsets_of([shape[1]] * len(lengths))
        tight = tight and len(set(own)) == 1
    else:
        offsets = arguments[f"{side}_offsets"] = offsets_of(own, rng.choice([0, 0, 5, 150]))
        shape = (offsets[-1] + rng.choice([0, 0, 3, 140]),)
    if tight:
        del arguments[f"{side}_lens"]
    return Placement(shape, spans(map(sum, zip(offsets, starts, strict=False)), lengths), arguments)


def place_pages(page, lengths, seen, rng):
    """Shuffled pages. A table entry that holds none of a sequence's `seen` keys is wild, or names the unused page."""
    starts = rng.choice([None, None, [rng.randint(0, 2 * page + 20) for _ in lengths]])
    arguments = {"kv_starts": starts, "kv_lens": lengths}
    starts = starts or [0] * len(lengths)
    width = -(-max(map(sum, zip(starts, lengths, strict=True)), default=0) // page) + rng.choice([0, 1, 40])
    rows = spans((b * width * page + start for b, start in enumerate(starts)), lengths)
    used = (rows[seen] // page).unique()

    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    ids = torch.randperm(len(used) + 1, generator=generator)
    junk = torch.tensor([ids[-1], ids[-1], -1, len(ids), 2**31 - 1, -(2**31)])
    table = junk[torch.randint(len(junk), (len(lengths) * width,), generator=generator)]
    table[used] = ids[:-1]
    arguments["page_table"] = table.view(len(lengths), width)
    return Placement((len(ids), page), table[rows // page] * page + rows % page, arguments)


@dataclass(frozen=True)
class Batch:
    """Sequences apart from any layout: `q`, `k` and `v` hold their real rows, one sequence after another."""

    kind: Kind
    q: Any
    k: Any
    v: Any
    q_lens: list
    kv_lens: list
    positions: list | None
    options: dict  # the mask and the softmax
    rng: random.Random

    @classmethod
    def of(cls, kind, device, q_lens, kv_lens, *, heads=(4, 2), positions=None, per_head=False, seed=0, **options):
        rng = random.Random(seed)
        shapes = [(sum(q_lens), heads[0], kind.dim), *((sum(kv_lens), heads[1], d) for d in (kind.dim, kind.v_dim))]
        values = [normal(shape, device, seed + 1000 * i) for i, shape in enumerate(shapes)]
        q, k, v = (
            with_head_scales(x, dtype, rng) if per_head and dtype in FP8 else operand(x, dtype)
            for x, dtype in zip(values, kind.types, strict=True)
        )
        if kind.capped:
            options.setdefault("softcap", rng.choice([1.5, 5.0, 30.0]))
        print(f"{kind} {heads=} {per_head=} {options}")
        return cls(kind, q, k, v, q_lens, kv_lens, positions, options, rng)

    @classmethod
    def random(cls, device, seed, kinds=KINDS, **fixed):
        """A mixed call: prefills, chunks, speculative steps, single tokens and empty sequences."""
        rng = random.Random(seed)
        group = GROUPS[seed % len(GROUPS)]
        kv_heads = rng.randint(1, 3 if group < 7 else 2)
        most_rows = 1600 // (group * kv_heads + 3)

        def sequence():
            rows = rng.choice([0, 1, 1, rng.randint(2, 8), rng.randint(9, most_rows + 9), most_rows])
            past = rng.choice([0, rng.randint(1, 130), rng.randint(120, 900), rng.randint(1000, 3300), 2100])
            return rows, rng.choice([rows + past] * 7 + [rows // 2, 1024, 0])

        def side():
            return rng.choice([None, None, 0, rng.randint(1, 40), rng.randint(100, 1500)])

        sequences = [sequence() for _ in range(rng.randint(0, 4))]
        sequences.append((rng.choice([1, 4, most_rows]), rng.choice([most_rows, 256, rng.randint(1025, 3300)])))
        rng.shuffle(sequences)
        options = {
            "causal": rng.random() < 0.5,
            "window": rng.choice([None, (side(), side())]),
            "align": rng.choice(["bottom_right", "bottom_right", "bottom_right", "top_left"]),
            "scale": rng.choice([None, None, None, None, 0.05, 0.0, -0.1]),
            "sinks": rng.choice([None, (2 * normal((kv_heads * group,), device, 4)).to(rng.choice([BF16, F16, F32]))]),
            "positions": rng.choice([None, [rng.choice([rng.randint(0, 5000), 1023, 2**30 + 77]) for _ in sequences]]),
            "per_head": rng.random() < 0.5,
        }
        q_lens, kv_lens = map(list, zip(*sequences, strict=True))
        heads = kv_heads * group, kv_heads
        return cls.of(kinds[seed % len(kinds)], device, q_lens, kv_lens, heads=heads, seed=seed, **options | fixed)

    @property
    def device(self):
        return elements(self.q).device

    def rows_of(self, pieces):
        """The rows of `q` in these (sequence, queries, keys)."""
        offsets = offsets_of(self.q_lens)
        return spans((offsets[b] + rows.start for b, rows, _ in pieces), (len(rows) for _, rows, _ in pieces))

    def select(self, pieces):
        """A batch with a sequence for each (sequence, queries, keys), where the last two are ranges."""
        offsets = offsets_of(self.kv_lens)
        q_lens, kv_lens = ([len(piece[i]) for piece in pieces] for i in (1, 2))
        kv_rows = spans((offsets[b] + keys.start for b, _, keys in pieces), kv_lens)
        positions = [(self.positions[b] if self.positions else 0) + keys.start for b, _, keys in pieces]
        q, k, v = take(self.q, self.rows_of(pieces)), take(self.k, kv_rows), take(self.v, kv_rows)
        positions = positions if any(positions) else None
        return replace(self, q=q, k=k, v=v, q_lens=q_lens, kv_lens=kv_lens, positions=positions)

    def whole(self, b):
        return b, range(self.q_lens[b]), range(self.kv_lens[b])

    def step(self, b, begin, end, trimmed):
        """Some queries of a causal sequence, with the keys that its cache holds by then."""
        past = self.kv_lens[b] - self.q_lens[b]
        left = (self.options.get("window") or (None,))[0]
        first = past + begin - left if trimmed and left is not None else 0
        return b, range(begin, end), range(max(first, 0), max(past + end, 0))

    def seen_keys(self):
        """The rows of `k` and `v` that some query sees."""
        mask = {key: self.options[key] for key in ("causal", "window", "align") if key in self.options}
        lengths = zip(self.q_lens, self.kv_lens, strict=True)
        seen = [reference.visible(*map(torch.empty, pair), **mask).any(0) for pair in lengths]
        return torch.cat([torch.zeros(0, dtype=torch.bool), *seen]).nonzero().flatten()

    def call(self, q_form="dense", kv_form="dense", *, strided=False, fill=POISON):
        """The batch in one layout. Padding, and keys that no query sees, hold the bit pattern `fill`."""
        rng, seen = self.rng, self.seen_keys()
        queries = place_rows("q", q_form, self.q_lens, rng)
        if isinstance(kv_form, int):
            keys = place_pages(kv_form, self.kv_lens, seen, rng)
        else:
            keys = place_rows("kv", kv_form, self.kv_lens, rng)

        # Rows that are a multiple of 8 long but not of 16, such as 72, are stored in rows of 80.
        usual = "padded" if self.kind.dim % 16 == 8 else "dense"
        layouts = [rng.choice([usual, "outer_swapped", rng.choice(LAYOUTS)]) if strided else usual for _ in "qkv"]
        tensors = [scattered(self.q, queries.shape, queries.slots, fill)]
        tensors += [scattered(take(x, seen), keys.shape, keys.slots[seen], fill) for x in (self.k, self.v)]
        arguments = dict(zip("qkv", map(laid_out, tensors, layouts), strict=True))

        notes = [f"q {q_form} {queries.shape}, kv {kv_form} {keys.shape}, {layouts=}"]
        for key, entries in (queries.arguments | keys.arguments | {"kv_positions": self.positions}).items():
            if entries is None:
                continue
            array = torch.as_tensor(entries, dtype=rng.choice([torch.int32, torch.int64])).to(self.device)
            arguments[key] = laid_out(array, rng.choice(["dense", "stepped", "transposed"])) if strided else array
            shown = f"{list(array.shape)} by {arguments[key].stride()}" if array.ndim > 1 else entries[:12]
            notes.append(f"{key}={shown} {name(array.dtype)}")
        print("  " + ", ".join(notes))
        return Call(arguments | self.options | {"out_dtype": self.kind.out, "return_lse": True}, queries)

    def run(self, q_form="dense", kv_form="dense", *, strided=False, **changes):
        return self.call(q_form, kv_form, strided=strided).run(**changes)

    def as_packed(self):
        """The reference's arguments."""
        offsets = {"q_offsets": offsets_of(self.q_lens), "kv_offsets": offsets_of(self.kv_lens)}
        return {"q": self.q, "k": self.k, "v": self.v} | offsets | self.options

    def assert_right(self, out, lse, out_scale=1.0):
        assert_right(out, lse, out_scale=out_scale, **self.as_packed())


class Call(NamedTuple):
    arguments: dict
    queries: Placement

    def run(self, **changes):
        """The real rows of `out` and `lse`, and then any `amax`. It checks the other rows."""
        out, lse, *amax = sb.attention(**self.arguments | changes)
        assert (out.shape[:-2], lse.shape) == (self.queries.shape, out.shape[:-1])
        out, lse = bits(out).flatten(0, -3).view(out.dtype), lse.flatten(0, -2)
        is_padding = torch.ones(len(out), dtype=torch.bool).index_fill_(0, self.queries.slots, False)
        padding = is_padding.nonzero().flatten()

        blank, sinks = take(out, padding).float().abs(), (self.arguments | changes).get("sinks")
        blank_lse = torch.tensor(-math.inf) if sinks is None else sinks.float()
        expected = torch.zeros_like(blank), blank_lse.expand(blank.shape[:2])
        assert_same_bits((blank, take(lse, padding)), expected, f"padding rows, with {changes.get('tuning')}")
        return self.real_rows(out), self.real_rows(lse), *amax

    def assert_replayable(self, results, **changes):
        """On a GPU, what `run` returned has the CPU's bits, unless the portable back end widened an FP8 q."""
        widened = PORTABLE and elements(self.arguments["q"]).dtype in FP8
        if on_gpu(results[0].device.type) and not widened:
            on_cpu = {key: moved(value, "cpu") for key, value in (self.arguments | changes).items()}
            with emulation.real_cpu():
                assert_same_bits(results, self.run(**on_cpu), "the CPU's")

    def real_rows(self, x):
        return take(x, self.queries.slots)


def tunings(device):
    """The CPU heeds none of them."""
    if not on_gpu(device):
        return [sb.Tuning(split=2, cluster=2, query_tile=192)]
    splits = [sb.Tuning(split=split, max_sms=sms) for split, sms in [(1, 0), (2, 0), (2, 1), (2, 7), (0, 3)]]
    grids = [(1, 128, 0), (2, 128, 2), (1, 192, 1), (2, 192, 0)]
    return splits + [sb.Tuning(cluster=cluster, query_tile=rows, max_sms=sms) for cluster, rows, sms in grids]
