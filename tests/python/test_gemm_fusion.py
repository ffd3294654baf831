"""gemm's row and block scales, its activations and its residual."""

import dataclasses
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

import block_oracle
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
    assert_same_bits,
    assert_within,
    bits,
    elements,
    laid_out,
    name,
    normal,
    relative_error,
)

TENSOR, ROW, STRIP, SQUARE = "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"
A_FORMATS, B_FORMATS = (None, TENSOR, ROW, STRIP, SQUARE), (None, TENSOR, ROW, SQUARE)
GATED = ("swiglu", "geglu", "geglu_tanh")
KINDS = ("relu", "gelu", "gelu_tanh", "silu", *GATED)
GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-30, 3e38]

GATED_BLOCKS = [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64)]
SCALED_BLOCKS = [*GATED_BLOCKS, (64, 32)]
CLUSTERS = [(1, 1), (2, 1), (1, 2)]


class Variant(NamedTuple):
    """What a kernel is compiled for, beside its tile."""

    a_format: str | None = None
    b_format: str | None = None
    activation: str | None = None
    residual: torch.dtype | None = None
    types: tuple = (E4M3, E4M3, BF16)  # of a, b and out
    aligned: bool = True  # the output's rows
    transposed: bool = False  # b


HALVES = (BF16, BF16, BF16)
BLOCK = Variant(STRIP, SQUARE)

# Each variant, the tiles that it runs with, and those among them that run under the sanitizer too.
VARIANTS = [
    (BLOCK, SCALED_BLOCKS, [(128, 256), (64, 32)]),
    (Variant(STRIP, SQUARE, "swiglu"), GATED_BLOCKS, [(128, 256)]),
    (Variant(STRIP, SQUARE, "gelu", F32, (E5M2, E4M3, F32), aligned=False), [(128, 128), (64, 64)], [(64, 64)]),
    (Variant(STRIP, SQUARE, None, BF16), [(128, 256), (64, 128)], []),
    (Variant(STRIP, ROW, "geglu", F16, (E4M3, E5M2, F16)), [(128, 128), (64, 64)], [(128, 128)]),
    (Variant(STRIP, TENSOR), [(128, 256)], []),
    (Variant(STRIP, None), [(64, 32)], []),
    (Variant(SQUARE, SQUARE), [(128, 256), (64, 64)], [(64, 64)]),
    (Variant(SQUARE, ROW), [(128, 64)], []),
    (Variant(ROW, SQUARE), [(128, 256), (64, 32)], []),
    (Variant(TENSOR, SQUARE, "swiglu"), [(128, 128)], []),
    (Variant(None, SQUARE), [(128, 128)], []),
    (Variant(ROW, ROW), [*SCALED_BLOCKS, (128, 192)], [(128, 192)]),
    (Variant(ROW, ROW, "swiglu", BF16, aligned=False), [(128, 256), (64, 64)], [(128, 256)]),
    (Variant(ROW, TENSOR, "relu", None, (E5M2, E5M2, F32)), [(128, 128)], []),
    (Variant(TENSOR, ROW), [(64, 128)], []),
    (Variant(TENSOR, TENSOR, "geglu_tanh"), [(128, 256), (128, 64)], []),
    (Variant(activation="swiglu", types=HALVES), GATED_BLOCKS, [(64, 64)]),
    (Variant(activation="swiglu", types=HALVES, transposed=True), [(128, 256), (64, 128)], [(128, 256)]),
    (Variant(activation="geglu", residual=F32, types=(F16, F16, F32)), [(128, 256), (64, 64)], []),
    (Variant(residual=BF16, types=HALVES), [(128, 256), (128, 192), (64, 32)], [(128, 256)]),
    (Variant(activation="silu", residual=F16, types=(F16, F16, F16), aligned=False), [(128, 192)], [(128, 192)]),
    (Variant(activation="gelu_tanh", residual=BF16, types=(BF16, BF16, F32), transposed=True), [(128, 64)], []),
]


def label(variant):
    traits = ["unaligned"] * (not variant.aligned) + ["transposed"] * variant.transposed
    return name([*(each or "no" for each in variant[:4]), variant.types, *traits]).replace("fp8_", "")


def each_part(function, x):
    """Rearranges an array, or both the data and the scales of an operand."""
    if isinstance(x, sb.Quantized):
        return sb.Quantized(function(x.data), x.scale if x.scale.ndim == 0 else function(x.scale), x.format)
    return function(x) if isinstance(x, torch.Tensor) else x


def values(x):
    return block_oracle.dequantize(x) if isinstance(x, sb.Quantized) and x.format != TENSOR else x


def scaled_operand(shape, dtype, format, seed):
    """On the CPU. No two scales are the same, so taking the wrong one shows."""
    data = normal(shape, "cpu", seed).to(dtype)
    if format is None:
        return data
    *batch, rows, k = shape
    blocks = (*batch, math.ceil(rows / 128) if format == SQUARE else rows, 1 if format == ROW else math.ceil(k / 128))
    return sb.Quantized(data, normal(() if format == TENSOR else blocks, "cpu", seed + 1).mul_(0.4).exp_(), format)


def on(device, x):
    if isinstance(x, sb.Quantized):
        return sb.Quantized(x.data.to(device), x.scale.to(device), x.format)
    return x.to(device) if isinstance(x, torch.Tensor) else x


class Case:
    """A random call of one variant, with dense arguments on the CPU."""

    def __init__(self, variant, seed, shape=None):
        self.variant, self.rng = variant, random.Random(f"{label(variant)} {seed}")
        rng, gated = self.rng, variant.activation in GATED
        m, width, k = shape or (
            rng.choice([1, rng.randint(2, 70), rng.randint(120, 200), 128]),
            rng.choice([1, 32, 96, rng.randint(2, 70), rng.randint(120, 280)]),
            rng.choice([0, rng.randint(1, 127), 128, rng.randint(129, 400), 16 * rng.randint(9, 30), 384]),
        )
        whole_blocks = gated and variant.b_format == SQUARE
        multiple = 128 if whole_blocks else 8 if variant.aligned else 1
        width = math.ceil(width / multiple) * multiple
        n = width * (1 + gated)
        batches = [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (2,)), ((2, 2), (2, 1))]
        a_batch, b_batch = batches[0] if shape else rng.choice(batches)
        self.shape = (*np.broadcast_shapes(a_batch, b_batch), m, width)

        self.a = scaled_operand((*a_batch, m, k), variant.types[0], variant.a_format, 10 * seed)
        self.b = scaled_operand((*b_batch, n, k), variant.types[1], variant.b_format, 10 * seed + 2)
        self.alpha = rng.choice([1.0, 0.37, -2.0]) / math.sqrt(max(k, 1))
        bias_type = rng.choice([None, BF16, F16, F32])
        self.bias = bias_type and normal((n,), "cpu", 10 * seed + 4).to(bias_type)
        self.activation = variant.activation and sb.Activation(
            variant.activation,
            slope=rng.choice([1.0, 1.702]) if variant.activation in ("silu", "swiglu") else 1.0,
            limit=rng.choice([None, 1.5]) if gated else None,
            up_offset=rng.choice([0.0, 1.0]) * gated,
            interleaved=gated and not whole_blocks and rng.random() < 0.5,
        )
        residual_shape = rng.choice([self.shape] * 3 + [self.shape[-2:], (*self.shape[:-2], 1, width), (width,)])
        self.residual = variant.residual and normal(residual_shape, "cpu", 10 * seed + 5).to(variant.residual)

        self.special = not shape and seed % 4 == 3
        scales = [x.scale for x in (self.a, self.b) if isinstance(x, sb.Quantized) and x.scale.numel() > 1]
        for x in (*scales, self.bias, self.residual) if self.special else ():
            for value in rng.sample(SPECIAL, min(4, x.numel() // 2)) if x is not None else ():
                x.view(-1)[rng.randrange(x.numel())] = torch.tensor(value).to(x.dtype)
        print(f"{seed=} {a_batch=} {b_batch=} {m=} {n=} {k=} {bias_type=} {residual_shape=} special={self.special}")
        print(f"  {self.activation}")

    def expected(self):
        """One matrix at a time, so that no axes merge."""
        batch = self.shape[:-2]
        a, b = (each_part(lambda x: x.expand(*batch, *x.shape[-2:]), x) for x in (self.a, self.b))
        residual = each_part(lambda x: x.expand(self.shape), self.residual)
        out = torch.empty(self.shape, dtype=self.variant.types[2])
        for index in torch.ones(batch).nonzero().tolist():
            one_a, one_b, added, target = (each_part(lambda x, i=tuple(index): x[i], x) for x in (a, b, residual, out))
            sb.gemm(
                one_a, one_b, alpha=self.alpha, bias=self.bias, activation=self.activation, residual=added, out=target
            )
        return out

    def assert_right(self, out):
        """The product is near FP64's, and the epilogue is within a few FP32 ulps of what follows from it."""
        linear = sb.gemm(self.a, self.b, alpha=self.alpha, bias=self.bias, out_dtype=F32)
        exact, magnitude = oracle.gemm(values(self.a), values(self.b), self.alpha, self.bias)
        assert_within(linear, exact, magnitude * (2e-3 if self.variant.types[0] in FP8 else 2e-5), "the product")
        exact, up = oracle.activation(linear, *dataclasses.astuple(self.activation)) if self.activation else (linear, 0)
        tolerance = 1e-6 * exact.abs() + 1e-7 * abs(up)
        assert_within(out, exact.double() + (0 if self.residual is None else self.residual.double()), tolerance)

    def assert_gives(self, expected, device, tuning=None):
        """With every argument in a random layout, and inside its output."""
        rng, variant, chosen = self.rng, self.variant, {}

        def arranged(what, x, layouts):
            chosen[what] = rng.choice(layouts)
            return None if x is None else laid_out(x.to(device), chosen[what])

        def operand(what, x, layouts):
            data = arranged(what, elements(x), layouts)
            if not isinstance(x, sb.Quantized):
                return data
            return sb.Quantized(data, arranged(f"{what}.scale", x.scale, LAYOUTS), x.format)

        layouts = ["padded"] * 4 + list(DENSE_ROW_LAYOUTS)
        a = operand("a", self.a, [*layouts, "transposed"])
        b = operand("b", self.b, ["transposed"] if variant.transposed else layouts)
        bias = arranged("bias", self.bias, ["dense", "misaligned", "stepped"])
        residual = arranged("residual", self.residual, DENSE_ROW_LAYOUTS)
        chosen["out"] = rng.choice(["dense", "padded", "outer_swapped"]) if variant.aligned else "misaligned"
        out = Guarded(self.shape, variant.types[2], device, chosen["out"])
        if variant.residual == variant.types[2] and rng.random() < 0.4:
            residual, chosen["residual"] = out.tensor.copy_(residual), "out itself"
        print(f"  {chosen}")

        options = {"alpha": self.alpha, "bias": bias, "activation": self.activation, "residual": residual}
        sb.gemm(a, b, **options, out=out.tensor, tuning=tuning)
        assert_same_bits(out.tensor, expected, str(tuning))
        out.assert_guards_intact()


def assert_right_in_any_layout(variant, count):
    for seed in range(count):
        case = Case(variant, seed)
        expected = case.expected()
        if not case.special:
            case.assert_right(expected)
        case.assert_gives(expected, "cpu")


@pytest.mark.parametrize("variant", [variant for variant, *_ in VARIANTS], ids=label)
def test_random_calls_on_the_cpu(variant):
    assert_right_in_any_layout(variant, 12)


@pytest.mark.parametrize("b_format", B_FORMATS)
@pytest.mark.parametrize("a_format", A_FORMATS)
def test_every_pair_on_the_cpu(a_format, b_format):
    assert_right_in_any_layout(Variant(a_format, b_format, types=(E5M2, E4M3, F32)), 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "block"),
    [
        pytest.param(
            variant, block, marks=[pytest.mark.sanitize] * (block in sanitized), id=f"{label(variant)}-{name(block)}"
        )
        for variant, blocks, sanitized in VARIANTS
        for block in blocks
    ],
)
def test_the_gpu_gives_the_cpu_bits(variant, block):
    """The last output printed is that of the call that failed."""

    def tuning(cluster, max_sms):
        return sb.Tuning(
            max_sms=max_sms, block_m=block[0], block_n=block[1], cluster_m=cluster[0], cluster_n=cluster[1]
        )

    # An odd count of ragged tiles, so that clusters have spare blocks, and several tiles for each SM.
    case = Case(variant, sum(block), (300, 275, 656))
    expected = case.expected()
    for cluster, max_sms in [((1, 1), 0), *((cluster, 2) for cluster in CLUSTERS)]:
        case.assert_gives(expected, "cuda", tuning(cluster, max_sms))

    # K wraps every ring, and ends within a block.
    case = Case(variant, sum(block) + 1, (3, 96, 2880))
    case.assert_gives(case.expected(), "cuda", tuning((1, 1), 0))

    for seed in range(block[0] + 2 * block[1], block[0] + 2 * block[1] + 8):
        case = Case(variant, seed)
        case.assert_gives(case.expected(), "cuda", tuning(case.rng.choice(CLUSTERS), case.rng.choice([0, 2, 7])))


@pytest.mark.parametrize("formats", [(STRIP, SQUARE), (ROW, ROW)], ids=name)
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("k", [128, 2880, 16384])
def test_accuracy_limit(device, formats, mean, k):
    a, b = (block_oracle.quantize(normal((64, k), "cpu", seed, mean), formats[seed]) for seed in (0, 1))
    out = sb.gemm(on(device, a), on(device, b), out_dtype=F32, tuning=sb.Tuning(block_m=64, block_n=64))
    assert relative_error(out.cpu(), oracle.gemm(values(a), values(b))[0]) <= 5e-4


@pytest.mark.parametrize(
    "variant",
    [BLOCK, Variant(STRIP, SQUARE, "swiglu"), Variant(ROW, ROW), Variant(None, None, "swiglu", None, HALVES)],
    ids=label,
)
def test_a_row_has_the_same_bits_at_any_m_and_place(device, variant):
    """The planner picks the tiles here. On a GPU, the largest M has many waves of them."""
    sizes = [1, 7, 64, 129] + [1000, 9000] * (device == "cuda")
    case = Case(variant, 0, (7, 1024 if device == "cuda" else 128, 400))
    expected = case.expected().to(device)
    a, b, bias = (on(device, x) for x in (case.a, case.b, case.bias))
    for m in sizes:
        rows = torch.arange(m, device=device) % 7
        many = each_part(lambda x, rows=rows: bits(x)[rows].view(x.dtype), a)
        out = sb.gemm(many, b, alpha=case.alpha, bias=bias, activation=case.activation)
        assert_same_bits(out, expected[rows], f"{m=}")


@pytest.mark.parametrize("shared", ["data", "scale"])
@pytest.mark.parametrize("side", [0, 1])
def test_data_and_scales_broadcast_apart(device, side, shared):
    """The other operand is one matrix, so the batch joins M if the strides seem to allow it."""
    operands = [scaled_operand((3, 5, 256), E4M3, ROW, 0), scaled_operand((3, 8, 256), E4M3, ROW, 2)]
    operands = [on(device, x) for x in operands]
    operands[1 - side] = each_part(lambda x: x[0], operands[1 - side])
    whole = getattr(operands[side], shared)
    operands[side] = dataclasses.replace(operands[side], **{shared: whole[:1].expand(whole.shape)})
    out = sb.gemm(*operands)
    for index in range(3):
        one = (each_part(lambda x, index=index: x[index] if x.ndim == 3 else x, x) for x in operands)
        assert_same_bits(out[index], sb.gemm(*one), f"matrix {index}")


@pytest.mark.parametrize(
    "activation", [*map(sb.Activation, KINDS), sb.Activation("silu", slope=0.01), GPT_OSS], ids=str
)
def test_activations_over_all_of_fp32(device, activation):
    """The product is zero, so the activation sees the bias."""
    codes = torch.randint(-(2**31), 2**31, (2**15 - len(SPECIAL),), generator=torch.Generator().manual_seed(0))
    x = torch.cat(
        [torch.tensor(SPECIAL), codes.int().view(F32), torch.linspace(-12, 12, 2**16), torch.linspace(-110, 110, 2**15)]
    )
    if activation.kind in GATED:
        up = normal(x.shape, "cpu", 1) * (5 if activation.limit else 0.1)
        x = torch.stack([x, up], 1 if activation.interleaved else 0).flatten()

    def run(device):
        a, b = (torch.zeros(rows, 8, dtype=BF16, device=device) for rows in (1, len(x)))
        tuning = sb.Tuning(block_m=64, block_n=128)
        return sb.gemm(a, b, bias=x.to(device), activation=activation, out_dtype=F32, tuning=tuning)[0].cpu()

    out = run(device)
    assert_same_bits(out, run("cpu"))
    exact, up = oracle.activation(x, *dataclasses.astuple(activation))
    assert torch.equal(out.isnan(), exact.isnan())
    assert (bits(out)[out.isnan()] == 0x7FFFFFFF).all()
    gates = x[::2] if activation.interleaved else x[: len(out)]
    tail = gates * activation.slope < -1
    tolerance = 6e-7 * exact.abs() + torch.where(tail, 1e-7 * up.abs() / activation.slope, 1e-44)
    assert_within(out[~out.isnan()], exact[~out.isnan()], tolerance[~out.isnan()])
    assert (out[gates < -1e5] == 0).all()


def test_a_name_is_an_activation_with_its_defaults():
    a, b = (scaled_operand((rows, 32), BF16, None, rows) for rows in (4, 16))
    for kind in KINDS:
        assert_same_bits(sb.gemm(a, b, activation=kind), sb.gemm(a, b, activation=sb.Activation(kind)), kind)


@pytest.mark.parametrize(("m", "n"), [(0, 256), (4, 0)])
def test_empty_output(device, m, n):
    a, b = on(device, scaled_operand((m, 64), E4M3, STRIP, 0)), on(device, scaled_operand((n, 64), E4M3, ROW, 2))
    residual = torch.zeros(m, n // 2, device=device)
    assert sb.gemm(a, b, activation=GPT_OSS, residual=residual).shape == (m, n // 2)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def fp8(format, rows, axis=-1):
    return sb.quantize(zeros(rows, 16), format, axis=axis)


def residual_over_out(cut):
    memory = zeros(5, 8)
    return {"out": memory[:4], "residual": cut(memory)}


UNSUPPORTED = sb.UnsupportedError

# An exception, what its message says, and the changes to a good call.
REFUSALS = [
    (UNSUPPORTED, "b has format fp8_1x128; this operator takes", lambda: {"b": fp8(STRIP, 8)}),
    (UNSUPPORTED, "a has format mxfp8; this operator takes", lambda: {"a": fp8("mxfp8", 4)}),
    (UNSUPPORTED, "b has format nvfp4; this operator takes", lambda: {"b": fp8("nvfp4", 8)}),
    (UNSUPPORTED, "a has type bf16 and b has format fp8_128x128", lambda: {"a": zeros(4, 16), "b": fp8(SQUARE, 8)}),
    (UNSUPPORTED, "a has type bf16 and b has format fp8_tensor", lambda: {"a": zeros(4, 16), "b": fp8(TENSOR, 8)}),
    (TypeError, "a has type e4m3 and b has type bf16", lambda: {"b": zeros(8, 16)}),
    (UNSUPPORTED, "a is fp8_1x128 along axis 0.*along K", lambda: {"a": fp8(STRIP, 4, axis=0)}),
    (UNSUPPORTED, "b is fp8_row along axis -2.*along K", lambda: {"b": fp8(ROW, 8, axis=-2)}),
    (
        ValueError,
        r"b.scale has shape \[8\].*\[8, 1\]",
        lambda: {"b": dataclasses.replace(fp8(ROW, 8), scale=zeros(8, dtype=F32))},
    ),
    (ValueError, "activation is 'tanh'; it must be 'relu' or", lambda: {"activation": "tanh"}),
    (ValueError, "activation.kind is 'glu'", lambda: {"activation": sb.Activation("glu")}),
    (TypeError, "activation is of type .*a name or a samebits.Activation", lambda: {"activation": torch.relu}),
    (TypeError, "activation.slope is of type str", lambda: {"activation": sb.Activation("silu", slope="1")}),
    (ValueError, "slope is 0; it must be positive", lambda: {"activation": sb.Activation("silu", slope=0)}),
    (ValueError, "slope is -1; it must be positive", lambda: {"activation": sb.Activation("silu", slope=-1)}),
    (ValueError, "only silu and swiglu have a slope", lambda: {"activation": sb.Activation("gelu", slope=2)}),
    (ValueError, "limit is 0; it must be positive", lambda: {"activation": sb.Activation("swiglu", limit=0)}),
    (ValueError, "up_offset is inf", lambda: {"activation": sb.Activation("geglu", up_offset=math.inf)}),
    (ValueError, "only swiglu, geglu and geglu_tanh", lambda: {"activation": sb.Activation("silu", limit=7)}),
    (ValueError, r"b has shape \[7, 16\].*even N", lambda: {"b": fp8(ROW, 7), "activation": "swiglu"}),
    (ValueError, r"out has shape \[4, 8\]; it must be \[4, 4\]", lambda: {"activation": "swiglu"}),
    (
        ValueError,
        r"bias has shape \[8\]; it must be \[16\]",
        lambda: {"b": fp8(ROW, 16), "bias": zeros(8), "activation": "geglu"},
    ),
    (UNSUPPORTED, "N / 2 must be a multiple of 128", lambda: {"b": fp8(SQUARE, 128), "activation": "swiglu"}),
    (UNSUPPORTED, "the activation is interleaved", lambda: {"b": fp8(SQUARE, 256), "activation": GPT_OSS}),
    (TypeError, "residual is of type float", lambda: {"residual": 1.0}),
    (TypeError, "residual has type e4m3", lambda: {"residual": zeros(4, 8, dtype=E4M3)}),
    (ValueError, r"residual has shape \[\]; it must be \[4, 8\]", lambda: {"residual": zeros()}),
    (ValueError, r"residual has shape \[4, 1\]", lambda: {"residual": zeros(4, 1)}),
    (ValueError, r"residual has shape \[2, 8\]", lambda: {"residual": zeros(2, 8)}),
    (ValueError, r"residual has shape \[1, 4, 8\]", lambda: {"residual": zeros(1, 4, 8)}),
    (ValueError, r"residual has strides \[1, 4\]", lambda: {"residual": zeros(8, 4).T}),
    (ValueError, "overlaps residual", lambda: residual_over_out(lambda x: x[1:])),
    (ValueError, "overlaps residual", lambda: residual_over_out(lambda x: x[0])),
    (ValueError, "overlaps residual", lambda: residual_over_out(lambda x: x[:4].view(F16))),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_bad_input(error, message, changes):
    out = Guarded((4, 8), BF16, "cpu").tensor
    with pytest.raises(error, match=message):
        sb.gemm(**{"a": fp8(STRIP, 4), "b": fp8(ROW, 8), "out": out} | changes())
    assert (bits(out) == POISON).all()


def test_the_kernel_query_takes_the_options():
    def kernels(**options):
        return set(sb.runtime.gemm_kernels((1, 512), (256, 512), "float8_e4m3fn", **options))

    changes = {"a_format": STRIP}, {"b_format": SQUARE}, {"activation": GPT_OSS}, {"residual_dtype": "float32"}
    for change in changes:
        assert kernels(**change), change
        assert kernels(**change).isdisjoint(kernels()), change
    with pytest.raises(ValueError, match="even N"):
        sb.runtime.gemm_workspace_bytes((1, 512), (255, 512), "bfloat16", activation="swiglu")
