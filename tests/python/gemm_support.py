"""Random calls of gemm and grouped_gemm, and the tiles and clusters that they can run with."""

import dataclasses
import itertools
import math
import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch

import samebits as sb
from emulation import real_cpu
from samebits import reference
from support import (
    BF16,
    DENSE_ROW_LAYOUTS,
    E4M3,
    F16,
    F32,
    FP8,
    LAYOUTS,
    PORTABLE,
    Guarded,
    assert_same_bits,
    assert_within,
    bits,
    elements,
    indices,
    laid_out,
    name,
    normal,
)

U8 = torch.uint8
TENSOR, ROW, STRIP, SQUARE = "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"
MXFP8, MXFP4, NVFP4 = MICRO = "mxfp8", "mxfp4", "nvfp4"
FORMATS = (TENSOR, ROW, STRIP, SQUARE, *MICRO)
FP4 = (MXFP4, NVFP4)
GATED = ("swiglu", "geglu", "geglu_tanh")
KINDS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", *GATED)
GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-30, 3e38]
ARCH = "sm_80" if PORTABLE else "sm_90a"
CLUSTERS = [(1, 1)] if PORTABLE else [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
ALIGNED_LAYOUTS = ("dense", "padded", "outer_swapped")


class Variant(NamedTuple):
    """What a kernel is compiled for, beside its tile."""

    a_format: str | None = None
    b_format: str | None = None
    activation: str | None = None
    residual: torch.dtype | None = None
    types: tuple = (E4M3, E4M3, BF16)  # of a, b and out
    aligned: bool = True  # the rows of the output and the residual
    transposed: bool = False  # b
    out_format: str | None = None
    measured: bool = False  # the output's tensor or global scale
    grouped: bool = False

    @property
    def decoded(self):
        return (self.types[0] in FP8) != (self.types[1] in FP8) or bool({*self[:2]} & {*MICRO})

    @property
    def in_fp8(self):
        return self.types[0] in FP8 and not self.decoded

    @property
    def accuracy_limit(self):
        return 5e-4 if self.in_fp8 else 2e-4


def product(a, b, out=BF16, activation=None, residual=None, **traits):
    """A variant. `a`, `b` and `out` are each a plain type, a format, or a format and its element type."""

    def side(x):
        if isinstance(x, str):
            return x, U8 if x in FP4 else E4M3
        return x if isinstance(x, tuple) else (None, x)

    formats, types = zip(side(a), side(b), side(out), strict=True)
    return Variant(*formats[:2], activation, residual, types, out_format=formats[2], **traits)


# Every format of b, with the operands that a model brings to it. FP32 results let no rounding hide a changed sum.
EVERY_FORMAT = [
    product(a, b, F32)
    for a, b in [
        (BF16, BF16),
        (TENSOR, TENSOR),
        (BF16, ROW),
        (STRIP, STRIP),
        (BF16, SQUARE),
        (MXFP8, MXFP8),
        (BF16, MXFP4),
        (NVFP4, NVFP4),
    ]
]


def label(variant):
    traits = [trait for trait in ("transposed", "measured", "grouped") if getattr(variant, trait)]
    traits += ["unaligned"] * (not variant.aligned) + [f"to_{variant.out_format}"] * bool(variant.out_format)
    return re.sub(r"(?<![a-z])fp8_", "", name([*(each or "no" for each in variant[:4]), variant.types, *traits]))


def kernels(variant, arch=ARCH):
    dtypes = ["float8_e4m3fn" if dtype == U8 else str(dtype).removeprefix("torch.") for dtype in variant.types]
    return sb.runtime.gemm_kernels(
        (256, 512),
        (4,) * variant.grouped + (512, 512),
        dtypes[0],
        b_dtype=dtypes[1],
        out_dtype=None if variant.types[2] == U8 else dtypes[2],
        b_transposed=variant.transposed,
        a_format=variant.a_format,
        b_format=variant.b_format,
        activation=variant.activation,
        residual_dtype=variant.residual and name(variant.residual),
        out_format=variant.out_format,
        measure=variant.measured or variant.out_format not in (TENSOR, NVFP4),
        grouped=variant.grouped,
        arch=arch,
    )


def tiles(variant, arch=ARCH):
    """Those that the planner may pick, as its kernels' names give them."""
    names = (re.sub(r"\bfp8_\d+x128", "", kernel.name) for kernel in kernels(variant, arch) if "gemm" in kernel.name)
    return sorted({tuple(map(int, re.findall(r"_(\d+)x(\d+)", each)[-1])) for each in names})


def nearest_tile(variant, tile):
    """One of Hopper's tiles, or under the portable back end that of its own which is most like it."""
    if not PORTABLE:
        return tile
    return min(tiles(variant), key=lambda own: sum(abs(math.log(x / y)) for x, y in zip(own, tile, strict=True)))


def clusters(variant, tile):
    """Each block needs a multiple of 8 rows to load for its neighbours."""
    columns = tile[1] // (1 + (variant.activation in GATED))
    return [(m, n) for m, n in CLUSTERS if tile[0] % (8 * n) == 0 and columns % (8 * m) == 0]


def tuning(tile=(0, 0), cluster=(0, 0), fallback=(0, 0), **others):
    fields = "block_m", "block_n", "cluster_m", "cluster_n", "fallback_m", "fallback_n"
    return sb.Tuning(**dict(zip(fields, (*tile, *cluster, *fallback), strict=True)), **others)


def with_tiles(*, every=(), one=(), sanitize=()):
    """Parametrizes `variant` and `tile` on the GPU. Those that get `one` tile take turns through their tiles."""
    chosen = [(variant, tile) for variant in every for tile in tiles(variant)]
    for turn, variant in enumerate(one):
        possible = tiles(variant)
        chosen += [(variant, possible[turn % len(possible)])] if possible else []

    def marks(variant, tile):
        extreme = variant in sanitize and (variant in one or tile in (min(tiles(variant)), max(tiles(variant))))
        return [pytest.mark.gpu] + [pytest.mark.sanitize] * extreme

    cases = [pytest.param(*each, marks=marks(*each), id=f"{label(each[0])}-{name(each[1])}") for each in chosen]
    return pytest.mark.parametrize(("variant", "tile"), cases)


def each_part(function, x):
    """Rearranges an array, or an operand's data and those of its scales that have axes."""
    if not isinstance(x, sb.Quantized):
        return function(x) if isinstance(x, torch.Tensor) else x
    data, scale, whole = (part if part is None or part.ndim == 0 else function(part) for part in parts(x))
    return sb.Quantized(data, scale, x.format, global_scale=whole)


def parts(x):
    return x.data, x.scale, x.global_scale


def on(device, x):
    if not isinstance(x, sb.Quantized):
        return x.to(device) if isinstance(x, torch.Tensor) else x
    data, scale, whole = (on(device, part) for part in parts(x))
    return sb.Quantized(data, scale, x.format, global_scale=whole)


def take_rows(x, rows):
    """`rows` is a slice or a tensor of indices. The format is not one whose rows share scales."""
    return each_part(lambda part: bits(part)[rows].view(part.dtype), x)


def assert_near_fp64(out, a, b, alpha, bias, share):
    """Rounding errors are proportional to the sum of the terms' magnitudes."""
    a, b = reference.values(a), reference.values(b)
    magnitude = reference.gemm(a.abs(), b.abs(), alpha=abs(alpha), bias=None if bias is None else bias.abs())
    assert_within(out, reference.gemm(a, b, alpha=alpha, bias=bias), magnitude * share, "the product")


def assert_same_result(actual, expected, what="out"):
    __tracebackhide__ = True
    if not isinstance(expected, sb.Quantized):
        return assert_same_bits(actual, expected, what)
    assert actual.format == expected.format
    for field in ("global_scale", "scale", "data")[expected.global_scale is None :]:
        assert_same_bits(getattr(actual, field), getattr(expected, field), f"{what}: {field}")
    return None


def comparable(x):
    """An operand with which an FP8 product has the CPU's bits on any GPU.

    The portable back end's tensor core rounds differently. So there the elements become multiples of one step, up to 7
    of them, and no tensor core has to round a sum of 128 products. All else in the order of arithmetic still shows.
    """
    if not PORTABLE or elements(x).dtype not in FP8 or elements(x).numel() == 0:
        return x
    values = elements(x).float()
    step = 2.0 ** math.ceil(math.log2(max(float(values.abs().max()), 1.0) / 7))
    data = (values / step).round().mul(step).to(elements(x).dtype)
    return dataclasses.replace(x, data=data) if isinstance(x, sb.Quantized) else data


def scaled_operand(shape, dtype, format, seed, *, per_matrix=False):
    """On the CPU. Neighbouring scales differ, so taking the wrong one shows."""
    generator = torch.Generator().manual_seed(seed)
    *batch, rows, k = shape

    def factors(*shape):
        return torch.randn(shape, generator=generator).mul_(0.4).exp_()

    if format in FP4:
        data = torch.randint(256, (*batch, rows, k // 2), generator=generator, dtype=U8)
    else:
        data = torch.randn(shape, generator=generator).to(dtype)
    whole = factors(*batch) if per_matrix else factors()
    if format in (None, TENSOR):
        return sb.Quantized(data, whole, format) if format else data
    length = reference.BLOCK_LENGTHS[format]
    blocks = (*batch, math.ceil(rows / 128) if format == SQUARE else rows, math.ceil(k / length) if length else 1)
    if format == NVFP4:
        return sb.Quantized(data, factors(*blocks).to(E4M3), format, global_scale=whole / 3)
    if format in MICRO:
        return sb.Quantized(data, torch.randint(123, 129, blocks, generator=generator, dtype=U8), format)
    return sb.Quantized(data, factors(*blocks), format)


class Case:
    """A random call of one variant, with dense arguments on the CPU.

    `shape` is M, the output's width and K, which are rounded up to what the variant needs. A grouped call has groups of
    these `sizes`, or of random ones that may leave rows over at both ends.
    """

    def __init__(self, variant, seed, shape=None, sizes=None):
        self.variant, self.rng = variant, random.Random(f"{label(variant)} {seed}")
        rng, gated = self.rng, variant.activation in GATED
        m, width, k = self._rounded(*shape or self._random_shape())
        n = width * (1 + gated)
        batches = [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (2,)), ((2, 2), (2, 1))]
        a_batch, b_batch = batches[0] if shape or variant.grouped else rng.choice(batches)
        self.shape = (*np.broadcast_shapes(a_batch, b_batch), m, width)
        self.offsets = self._offsets(m, sizes) if variant.grouped else None
        b_batch = (len(self.offsets) - 1,) if variant.grouped else b_batch

        self.a = scaled_operand((*a_batch, m, k), variant.types[0], variant.a_format, 10 * seed)
        self.b = scaled_operand(
            (*b_batch, n, k), variant.types[1], variant.b_format, 10 * seed + 2, per_matrix=variant.grouped
        )
        if variant.in_fp8:
            self.a, self.b = comparable(self.a), comparable(self.b)
        self.alpha = rng.choice([1.0, 0.37, -2.0]) / math.sqrt(max(k, 1))
        bias_type = rng.choice([None, BF16, F16, F32])
        bias_shape = (*b_batch, n) if variant.grouped and rng.random() < 0.8 else (n,)
        self.bias = bias_type and normal(bias_shape, "cpu", 10 * seed + 4).to(bias_type)
        self.activation = variant.activation and sb.Activation(
            variant.activation,
            slope=rng.choice([1.0, 1.702]) if variant.activation in ("silu", "swiglu") else 1.0,
            limit=rng.choice([None, 1.5]) if gated else None,
            up_offset=rng.choice([0.0, 1.0]) * gated,
            interleaved=gated and variant.b_format != SQUARE and rng.random() < 0.5,
        )
        residual_shape = rng.choice([self.shape] * 3 + [self.shape[-2:], (*self.shape[:-2], 1, width), (width,)])
        self.residual = variant.residual and normal(residual_shape, "cpu", 10 * seed + 5).to(variant.residual)
        has_scale = variant.out_format in (TENSOR, NVFP4) and not variant.measured
        self.quantize_scale = rng.choice([0.0123, torch.tensor(0.0021)]) if has_scale else None

        self.special = not shape and seed % 4 == 3
        if self.special:
            self._add_special_values()
        print(f"{seed=} {a_batch=} {b_batch=} {m=} {n=} {k=} {bias_type=} {residual_shape=} special={self.special}")
        print(f"  {self.activation} offsets={self.offsets and self.offsets[:20]}")

    def _random_shape(self):
        rng = self.rng
        return (
            rng.choice([1, rng.randint(2, 70), rng.randint(120, 200), 128]),
            rng.choice([1, 32, 96, rng.randint(2, 70), rng.randint(120, 280)]),
            rng.choice([0, rng.randint(1, 127), 128, rng.randint(129, 400), 16 * rng.randint(9, 30), 384]),
        )

    def _rounded(self, m, width, k):
        variant = self.variant
        multiple = (16 if variant.out_format else 8) if variant.aligned else 1
        multiple *= 2 if variant.out_format in FP4 else 1
        if variant.activation in GATED and variant.b_format == SQUARE:
            multiple = 128
        return m, math.ceil(width / multiple) * multiple, k + k % 2 * (U8 in variant.types[:2])

    def _offsets(self, m, sizes):
        if sizes is not None:
            return [0, *itertools.accumulate(sizes)]
        rng = self.rng
        inside = sorted(rng.choices([rng.randint(0, m) for _ in range(5)], k=rng.randint(3, 7)))
        return [rng.choice([0, 0, inside[0]]), *inside[1:-1], rng.choice([m, inside[-1]])]

    def _add_special_values(self):
        scales = [x.scale for x in (self.a, self.b) if isinstance(x, sb.Quantized) and x.scale.numel() > 1]
        for x in (*scales, self.bias, self.residual):
            for value in self.rng.sample(SPECIAL, min(4, x.numel() // 2)) if x is not None else ():
                place = self.rng.randrange(x.numel())
                if x.element_size() == 1:
                    x.view(U8).view(-1)[place] = self.rng.choice([0, 1, 0x7E, 0x7F, 0x80, 254, 255])
                else:
                    x.view(-1)[place] = torch.tensor(value).to(x.dtype)

    def _matrices(self, out):
        """The arguments of one dense product after another."""
        residual = each_part(lambda x: x.expand(self.shape), self.residual)
        if not self.variant.grouped:
            batch = self.shape[:-2]
            a, b = (each_part(lambda x: x.expand(*batch, *x.shape[-2:]), x) for x in (self.a, self.b))
            for index in np.ndindex(batch):
                yield *(each_part(lambda x, i=index: x[i], x) for x in (a, b, residual, out)), self.bias
            return
        a = self.a
        if self.variant.a_format == SQUARE:  # the same values, in a format that can be cut anywhere
            a = sb.Quantized(a.data, a.scale.repeat_interleave(128, 0)[: len(a.data)], STRIP)
        for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(self.offsets))):
            b = each_part(lambda x, group=group: x[group], self.b)
            bias = self.bias if self.bias is None or self.bias.ndim == 1 else self.bias[group]
            yield take_rows(a, rows), b, take_rows(residual, rows), out[rows], bias

    @real_cpu()
    def expected(self):
        """By the definitions: one matrix or group at a time, so that no axes merge, and then `quantize`."""
        variant = self.variant
        out = torch.zeros(self.shape, dtype=F32 if variant.out_format else variant.types[2])
        for a, b, residual, target, bias in self._matrices(out):
            sb.gemm(a, b, alpha=self.alpha, bias=bias, activation=self.activation, residual=residual, out=target)
        if not variant.out_format:
            return out
        element = "e4m3" if variant.types[2] == U8 else name(variant.types[2])[:4]
        return sb.quantize(out, variant.out_format, scale=self.quantize_scale, element=element)

    def assert_right(self, out):
        """The product is near FP64's, and the epilogue is within a few FP32 ulps of what follows from it."""
        linear = sb.gemm(self.a, self.b, alpha=self.alpha, bias=self.bias, out_dtype=F32)
        share = 2e-3 if self.variant.in_fp8 else 2e-5
        assert_near_fp64(linear, self.a, self.b, self.alpha, self.bias, share)
        exact = reference.activation(linear, self.activation) if self.activation else linear
        up = reference.gate_and_up(linear, self.activation)[1] if self.activation else 0
        tolerance = 1e-6 * exact.abs() + 1e-7 * abs(up)
        assert_within(out, exact.double() + (0 if self.residual is None else self.residual.double()), tolerance)

    def arguments(self, device):
        """Dense ones, for `run`."""
        names = "a", "b", "alpha", "bias", "activation", "residual", "quantize_scale"
        arguments = {key: on(device, getattr(self, key)) for key in names}
        arguments |= {"out_dtype": self.variant.types[2], "out_format": self.variant.out_format}
        return arguments | ({"offsets": indices(self.offsets, device)} if self.variant.grouped else {})

    def assert_gives(self, expected, device, tuning=None):
        """With every argument in a random layout, and inside its output."""
        rng, variant, chosen, guards = self.rng, self.variant, {}, []

        def arranged(what, x, layouts):
            chosen[what] = rng.choice(layouts)
            return None if x is None else laid_out(x.to(device), chosen[what])

        def guarded(what, like, layouts):
            chosen[what] = rng.choice(layouts)
            if like is None:
                return None
            guards.append(Guarded(like.shape, like.dtype, device, chosen[what]))
            return guards[-1].tensor

        def operand(place, what, x, layouts):
            data = place(what, elements(x), layouts)
            if not isinstance(x, sb.Quantized):
                return data
            scale = place(f"{what}.scale", x.scale, ["dense", "dense", *LAYOUTS])
            return sb.Quantized(data, scale, x.format, global_scale=place(f"{what}.global", x.global_scale, LAYOUTS))

        layouts = ["padded"] * 4 + list(DENSE_ROW_LAYOUTS)
        b_layouts = ["transposed"] if variant.transposed else layouts + ["transposed"] * (variant.types[1].itemsize < 2)
        # Either the output or the residual is enough to make a call unaligned.
        odd = None if variant.aligned else rng.choice(["out", "residual"] if variant.residual else ["out"])
        usual = ALIGNED_LAYOUTS if variant.aligned else DENSE_ROW_LAYOUTS
        arguments = self.arguments(device) | {
            "a": operand(arranged, "a", self.a, [*layouts, "transposed"]),
            "b": operand(arranged, "b", self.b, b_layouts),
            "bias": arranged("bias", self.bias, ["dense", "misaligned", "stepped"]),
            "residual": arranged("residual", self.residual, ["misaligned"] if odd == "residual" else usual),
            "out": operand(guarded, "out", expected, ["misaligned"] if odd == "out" else usual),
        }
        if variant.grouped:
            offsets = indices(self.offsets, device, rng.choice([torch.int32, torch.int64]))
            arguments["offsets"] = arranged("offsets", offsets, ["dense", "misaligned", "stepped"])
        if variant.residual == variant.types[2] and odd != "residual" and rng.random() < 0.4:
            arguments["residual"], chosen["residual"] = arguments["out"].copy_(arguments["residual"]), "out itself"
        print(f"  {chosen}")

        assert run(**arguments, tuning=tuning) is arguments["out"]
        assert_same_result(arguments["out"], expected, str(tuning))
        for guard in guards:
            guard.assert_guards_intact()


def run(**arguments):
    return (sb.grouped_gemm if "offsets" in arguments else sb.gemm)(**arguments)


def assert_right_in_any_layout(variant, count):
    for seed in range(count):
        case = Case(variant, seed)
        expected = case.expected()
        if not (case.special or variant.grouped or variant.out_format):
            case.assert_right(expected)
        case.assert_gives(expected, "cpu")


def assert_the_gpu_gives_the_cpu_bits(variant, tile, count=5, device="cuda"):
    """The last output printed is that of the call that failed."""
    # An odd count of ragged tiles, so that clusters have spare blocks, and several tiles for each SM.
    case = Case(variant, sum(tile), (300, 275, 656))
    expected = case.expected()
    case.assert_gives(expected, device, tuning(tile, (1, 1)))
    for cluster in clusters(variant, tile):
        case.assert_gives(expected, device, tuning(tile, cluster, max_sms=max(2, math.prod(cluster))))

    # K wraps every ring, and ends within a block.
    case = Case(variant, sum(tile) + 1, (3, 96, 2880))
    case.assert_gives(case.expected(), device, tuning(tile, (1, 1)))

    for seed in range(tile[0] + 2 * tile[1], tile[0] + 2 * tile[1] + count):
        case = Case(variant, seed)
        cluster, max_sms = case.rng.choice(clusters(variant, tile)), case.rng.choice([0, 4, 7])
        case.assert_gives(case.expected(), device, tuning(tile, cluster, max_sms=max_sms))
