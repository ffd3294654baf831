"""attention on MXFP8 operands, which has the bits of BF16 attention on their values."""

import pytest
import torch

import samebits as sb
from attention_support import KINDS, Q_FORMS, Batch, assert_right, in_mxfp8
from samebits import reference
from support import BF16, F16, assert_same_bits, laid_out, normal, relative_error, seeds

AXES = {"q": -1, "k": -1, "v": -3}


@seeds(cpu=14, gpu=28, sanitize=2)
def test_mxfp8_has_the_bits_of_its_values_in_bf16(device, seed):
    batch = Batch.random(device, seed + 3000, [kind for kind in KINDS if kind.types == (BF16,) * 3])
    rng = batch.rng
    arguments = batch.call(rng.choice(Q_FORMS), rng.choice(Q_FORMS), fill=0).arguments
    quantized = {}
    for key in rng.choice(["qkv", "kv"]):
        x = arguments[key]
        x = x * 2 ** normal((*x.shape[:-1], 1), device, seed).clamp(-2, 1)  # so that scales differ
        element, layout = rng.choice(["e4m3", "e5m2"]), rng.choice(["dense", "misaligned", "outer_swapped"])
        print(f"{key}: {element} {layout}")
        mx = sb.quantize(x, "mxfp8", axis=AXES[key] + rng.choice([0, x.ndim]), element=element)
        quantized[key] = sb.Quantized(laid_out(mx.data, layout), mx.scale, "mxfp8", axis=mx.axis)
    widened = {key: reference.values(x).to(BF16) for key, x in quantized.items()}
    tuning = sb.Tuning(split=rng.randint(0, 2))
    assert_same_bits(sb.attention(**arguments | quantized, tuning=tuning), sb.attention(**arguments | widened))


@pytest.mark.parametrize("keys", [pytest.param(256, marks=pytest.mark.emulate), 8192])
@pytest.mark.parametrize("mean", [0, 1])
def test_mxfp8_meets_the_16_bit_accuracy_limit(device, keys, mean):
    shapes = {"q": (1, 8, 4, 128), "k": (1, keys, 1, 128), "v": (1, keys, 1, 128)}
    q, k, v = (in_mxfp8(key, normal(shapes[key], device, seed, mean)) for seed, key in enumerate("qkv"))
    out = sb.attention(q, k, v)
    assert out.dtype == BF16
    assert relative_error(out, reference.attention(q, k, v)) <= 4e-3


@pytest.mark.parametrize(("rows", "keys"), [(0, 40), (3, 0)])
def test_empty_mxfp8_operands(device, rows, keys):
    lengths = {"q": rows, "k": keys, "v": keys}
    q, k, v = (in_mxfp8(key, normal((2, length, 2, 128), device, 1)) for key, length in lengths.items())
    assert_right(*sb.attention(q, k, v, return_lse=True), *map(reference.values, (q, k, v)))


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (sb.UnsupportedError, "v is mxfp8 along axis -1.*the sequence", lambda x: {"v": in_mxfp8("k", x)}),
        (sb.UnsupportedError, "k is mxfp8 along axis -3.*head dimension", lambda x: {"k": in_mxfp8("v", x)}),
        (sb.UnsupportedError, "q is mxfp8 along axis 2", lambda x: {"q": sb.quantize(x, "mxfp8", axis=2)}),
        (sb.UnsupportedError, "k has format fp8_row", lambda x: {"k": sb.quantize(x, "fp8_row")}),
        (TypeError, "formats mxfp8, plain and plain", lambda x: {"k": x, "v": x}),
        (TypeError, "formats mxfp8, mxfp8 and fp8_tensor", lambda x: {"v": sb.quantize(x, "fp8_tensor")}),
        (TypeError, "q has type f16", lambda x: {"q": x.to(F16)}),
        (TypeError, "formats fp8_tensor, mxfp8 and mxfp8", lambda x: {"q": sb.quantize(x, "fp8_tensor")}),
    ],
)
def test_other_axes_and_mixes_are_refused(error, message, changes):
    x = torch.zeros(1, 32, 2, 32, dtype=BF16)
    with pytest.raises(error, match=message):
        sb.attention(**{key: in_mxfp8(key, x) for key in "qkv"} | changes(x))
