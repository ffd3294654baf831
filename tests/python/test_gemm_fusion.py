"""gemm's row and block scales, its activations and its residual."""

import dataclasses
import math

import pytest
import torch

import samebits as sb
from gemm_support import (
    GATED,
    GPT_OSS,
    KINDS,
    ROW,
    SPECIAL,
    SQUARE,
    STRIP,
    TENSOR,
    Case,
    Variant,
    assert_right_in_any_layout,
    assert_the_gpu_gives_the_cpu_bits,
    each_part,
    label,
    nearest_tile,
    on,
    scaled_operand,
    tiles,
)
from samebits import reference
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    POISON,
    Guarded,
    assert_same_bits,
    assert_within,
    bits,
    name,
    normal,
    relative_error,
)

FP8_FORMATS = (None, TENSOR, ROW, STRIP, SQUARE)

HALVES = (BF16, BF16, BF16)
BLOCK = Variant(STRIP, SQUARE)

# Each variant, the tiles that it runs with (None: all), and those among them that run under the sanitizer too.
VARIANTS = [
    (BLOCK, None, [(192, 80), (128, 256), (64, 32), (32, 16)]),
    (Variant(STRIP, SQUARE, "swiglu"), None, [(128, 256)]),
    (
        Variant(STRIP, SQUARE, "gelu", F32, (E5M2, E4M3, F32), aligned=False),
        [(128, 128), (128, 112), (64, 64)],
        [(64, 64)],
    ),
    (Variant(STRIP, SQUARE, None, BF16), [(128, 256), (64, 128)], []),
    (Variant(STRIP, ROW, "geglu", F16, (E4M3, E5M2, F16)), [(128, 224), (128, 128), (64, 64)], [(128, 128)]),
    (Variant(STRIP, TENSOR), [(128, 256)], []),
    (Variant(STRIP, None), [(64, 32), (32, 32)], []),
    (Variant(SQUARE, SQUARE), [(192, 96), (128, 256), (64, 64)], [(64, 64)]),
    (Variant(SQUARE, ROW), [(192, 128), (128, 80), (128, 64)], []),
    (Variant(ROW, SQUARE), [(128, 256), (64, 32), (32, 64)], []),
    (Variant(TENSOR, SQUARE, "swiglu"), [(128, 128)], []),
    (Variant(None, SQUARE), [(128, 128)], []),
    (Variant(ROW, ROW), None, [(128, 192)]),
    (Variant(ROW, ROW, "swiglu", BF16, aligned=False), [(128, 256), (64, 64)], [(128, 256)]),
    (Variant(ROW, TENSOR, "relu", None, (E5M2, E5M2, F32)), [(128, 128)], []),
    (Variant(TENSOR, ROW), [(64, 128)], []),
    (Variant(TENSOR, TENSOR, "geglu_tanh"), [(128, 256), (128, 64)], []),
    (Variant(activation="swiglu", types=HALVES), None, [(64, 64)]),
    (Variant(activation="swiglu", types=HALVES, transposed=True), [(128, 256), (64, 128)], [(128, 256)]),
    (Variant(activation="geglu", residual=F32, types=(F16, F16, F32)), [(128, 256), (64, 64)], []),
    (Variant(residual=BF16, types=HALVES), [(128, 256), (128, 192), (128, 160), (64, 32), (32, 16)], [(128, 256)]),
    (Variant(activation="silu", residual=F16, types=(F16, F16, F16), aligned=False), [(128, 192)], [(128, 192)]),
    (Variant(activation="gelu_tanh", residual=BF16, types=(BF16, BF16, F32), transposed=True), [(128, 64)], []),
]


@pytest.mark.parametrize("variant", [variant for variant, *_ in VARIANTS], ids=label)
def test_random_calls_on_the_cpu(variant):
    assert_right_in_any_layout(variant, 12)


@pytest.mark.parametrize("b_format", FP8_FORMATS)
@pytest.mark.parametrize("a_format", FP8_FORMATS)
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
        for block in blocks or tiles(variant)
    ],
)
def test_the_gpu_gives_the_cpu_bits(variant, block):
    assert_the_gpu_gives_the_cpu_bits(variant, nearest_tile(variant, block))


@pytest.mark.parametrize("formats", [(STRIP, SQUARE), (ROW, ROW)], ids=name)
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("k", [128, 2880, 16384])
def test_accuracy_limit(device, formats, mean, k):
    a, b = (reference.quantize(normal((64, k), "cpu", seed, mean), formats[seed]) for seed in (0, 1))
    out = sb.gemm(on(device, a), on(device, b), out_dtype=F32, tuning=sb.Tuning(block_m=64, block_n=64))
    assert relative_error(out.cpu(), reference.gemm(a, b)) <= 5e-4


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
    "activation",
    [*map(sb.Activation, KINDS), sb.Activation("silu", slope=0.01), sb.Activation("softcap", limit=30.0), GPT_OSS],
    ids=str,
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
    exact, up = reference.activation(x, activation), reference.gate_and_up(x, activation)[1]
    assert torch.equal(out.isnan(), exact.isnan())
    assert (bits(out)[out.isnan()] == 0x7FFFFFFF).all()
    gates = x[::2] if activation.interleaved else x[: len(out)]
    tail = gates * activation.slope < -1
    tolerance = 6e-7 * exact.abs() + torch.where(tail, 1e-7 * abs(up) / activation.slope, 1e-44)
    assert_within(out[~out.isnan()], exact[~out.isnan()], tolerance[~out.isnan()])
    assert (out[gates < -1e5] == (-activation.limit if activation.kind == "softcap" else 0)).all()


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
    (UNSUPPORTED, "a has format fp8_1x128 and b has type bf16", lambda: {"b": zeros(8, 16)}),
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
    (ValueError, "only silu, sigmoid and swiglu have a slope", lambda: {"activation": sb.Activation("gelu", slope=2)}),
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
