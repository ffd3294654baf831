"""Bad input is refused with the argument's name, its value and the rule, and `out` stays untouched."""

import math

import numpy as np
import pytest
import torch

import samebits as sb
from support import BF16, E4M3, F16, F32, POISON, Guarded, bits

U8 = torch.uint8


def quantized(data, scale):
    return sb.Quantized(data, scale, "fp8_tensor")


def scaled(z, heads, scale):
    return quantized(z(2, 7, heads, 16, dtype=E4M3), scale)


def ints(z, *shape):
    return z(*shape, dtype=torch.int32)


def cache(k, v_dim=None):
    return {"k": k, "v": k[..., :v_dim]}


def paged(z):
    return cache(z(9, 4, 2, 16)) | {"page_table": ints(z, 2, 3), "kv_lens": ints(z, 2)}


def over(z, argument, shape):
    """An `out`, and an index array in the same memory."""
    out = z(2, 5, 4, 16)
    return {"out": out, argument: out.view(torch.int32).flatten()[: math.prod(shape)].view(shape)}


# An exception, what its message says, and the changes to a good call. `z(*shape, dtype=BF16)` makes zeros.
GEMM = [
    (TypeError, "a is of type list; it must be an array", lambda z: {"a": [[1.0]]}),
    (TypeError, "b is of type NoneType", lambda z: {"b": None}),
    (TypeError, "b is of type .*ndarray.*same framework", lambda z: {"b": np.zeros((8, 16), np.float16)}),
    (TypeError, "a has type f32", lambda z: {"a": z(4, 16, dtype=F32)}),
    (TypeError, "a is torch.complex64", lambda z: {"a": z(4, 16, dtype=torch.complex64)}),
    (TypeError, "a is torch.float8_e4m3fnuz", lambda z: {"a": z(4, 16, dtype=torch.float8_e4m3fnuz)}),
    (TypeError, "bf16 and b has type f16", lambda z: {"b": z(8, 16, dtype=F16)}),
    (TypeError, "e4m3 and b has type bf16", lambda z: {"a": z(4, 16, dtype=E4M3)}),
    (TypeError, "a has type bf16.*fp8_tensor", lambda z: {"a": quantized(z(4, 16), z(dtype=F32))}),
    (TypeError, "a.scale is of type float", lambda z: {"a": quantized(z(4, 16, dtype=E4M3), 1.0)}),
    (TypeError, "a.scale has type bf16", lambda z: {"a": quantized(z(4, 16, dtype=E4M3), z())}),
    (ValueError, r"a.scale has shape \[4, 1\]", lambda z: {"a": quantized(z(4, 16, dtype=E4M3), z(4, 1, dtype=F32))}),
    (ValueError, r"a has shape \[16\]", lambda z: {"a": z(16)}),
    (ValueError, "a has 9 dimensions", lambda z: {"a": z(*[1] * 7, 4, 16)}),
    (ValueError, r"b has shape \[16, 8\].*same K", lambda z: {"b": z(16, 8)}),
    (ValueError, "must broadcast", lambda z: {"a": z(2, 4, 16), "b": z(3, 8, 16)}),
    (ValueError, r"bias has shape \[4\]; it must be \[8\]", lambda z: {"bias": z(4)}),
    (TypeError, "bias has type i32", lambda z: {"bias": z(8, dtype=torch.int32)}),
    (TypeError, "alpha is of type str", lambda z: {"alpha": "1"}),
    (TypeError, "alpha is of type torch.Tensor", lambda z: {"alpha": z()}),
    (ValueError, "alpha is too large", lambda z: {"alpha": 10**400}),
    (TypeError, "out_dtype is float128", lambda z: {"out_dtype": "float128"}),
    (TypeError, "out_dtype is of type list", lambda z: {"out_dtype": []}),
    (TypeError, "out is bfloat16 and out_dtype is float32", lambda z: {"out_dtype": F32}),
    (TypeError, "out has type e4m3", lambda z: {"out": None, "out_dtype": E4M3}),
    (ValueError, r"out has shape \[8, 4\]; it must be \[4, 8\]", lambda z: {"out": z(8, 4)}),
    (ValueError, r"out has strides \[1, 4\]", lambda z: {"out": z(8, 4).T}),
    (ValueError, "out has shape.*overlap itself", lambda z: {"out": z(8).expand(4, 8)}),
    (ValueError, "out at .* overlaps a", lambda z: {"a": (x := z(4, 16)), "out": x[:, 8:]}),
    (ValueError, "out at .* overlaps bias", lambda z: {"out": (x := z(4, 8)), "bias": x[3]}),
    (TypeError, "tuning is of type dict", lambda z: {"tuning": {"max_sms": 1}}),
    (TypeError, "tuning.block_m is of type float", lambda z: {"tuning": sb.Tuning(block_m=64.0)}),
    (ValueError, "tuning.max_sms is 4294967296", lambda z: {"tuning": sb.Tuning(max_sms=2**32)}),
    (ValueError, "max_sms is -1", lambda z: {"tuning": sb.Tuning(max_sms=-1)}),
]

ATTENTION = [
    (ValueError, r"q has shape \[5, 4, 16\]", lambda z: {"q": z(5, 4, 16)}),
    (ValueError, r"k has shape \[2, 7, 2, 32\].*head dimension", lambda z: {"k": z(2, 7, 2, 32)}),
    (ValueError, r"k has shape \[1, 7, 2, 16\].*batch", lambda z: cache(z(1, 7, 2, 16))),
    (ValueError, r"v has shape \[2, 6, 2, 16\]", lambda z: {"v": z(2, 6, 2, 16)}),
    (ValueError, "q has 3 heads and k has 2", lambda z: {"q": z(2, 5, 3, 16)}),
    (ValueError, r"v has shape \[2, 7, 2, 4096\].*head dimension", lambda z: {"v": z(2, 7, 2, 4096)}),
    (TypeError, "bf16, bf16 and f16", lambda z: {"v": z(2, 7, 2, 16, dtype=F16)}),
    (TypeError, "bf16, e4m3 and bf16", lambda z: {"k": z(2, 7, 2, 16, dtype=E4M3)}),
    (TypeError, "e4m3, bf16 and bf16", lambda z: {"q": z(2, 5, 4, 16, dtype=E4M3)}),
    (ValueError, r"q has shape \[2, 5, 4, 257\].*from 1 to 256", lambda z: {"q": z(2, 5, 4, 257)}),
    (ValueError, r"k has shape \[7, 16\]", lambda z: {"k": z(7, 16)}),
    (sb.UnsupportedError, "MLA's absorbed form", lambda z: {"q": z(2, 5, 4, 576)} | cache(z(2, 7, 1, 576), 512)),
    (ValueError, r"q.scale has shape \[2\].*each head: \[4\]", lambda z: {"q": scaled(z, 4, z(2, dtype=F32))}),
    (ValueError, r"k.scale has shape \[4\].*each head: \[2\]", lambda z: {"k": scaled(z, 2, z(4, dtype=F32))}),
    (ValueError, r"k.scale has shape \[1, 2\]", lambda z: {"k": scaled(z, 2, z(1, 2, dtype=F32))}),
    (ValueError, r"k.scale has shape \[1, 16\]", lambda z: {"k": scaled(z, 1, z(1, 16, dtype=F32))}),
    (ValueError, r"v.scale has shape \[2, 1, 2, 1\]", lambda z: {"v": scaled(z, 2, z(2, 1, 2, 1, dtype=F32))}),
    (ValueError, r"v.scale has shape \[1, 1, 1, 2, 1", lambda z: {"v": scaled(z, 2, z(1, 1, 1, 2, 1, dtype=F32))}),
    (TypeError, "v.scale has type bf16", lambda z: {"v": scaled(z, 2, z(2))}),
    (ValueError, "with q_offsets it must be packed", lambda z: {"q_offsets": ints(z, 3)}),
    (ValueError, r"q_offsets has shape \[0\]", lambda z: {"q": z(5, 4, 16), "q_offsets": ints(z, 0)}),
    (ValueError, r"q_offsets has shape \[\]", lambda z: {"q": z(5, 4, 16), "q_offsets": ints(z)}),
    (TypeError, "q_offsets has type f32", lambda z: {"q": z(5, 4, 16), "q_offsets": z(3, dtype=F32)}),
    (ValueError, "q has 3 sequences.*same batch", lambda z: {"q": z(5, 4, 16), "q_offsets": ints(z, 4)}),
    (ValueError, r"out has shape.*must be \[5, 4, 16\]", lambda z: {"q": z(5, 4, 16), "q_offsets": ints(z, 3)}),
    (ValueError, r"k has shape \[7, 2, 16\]; without kv_offsets", lambda z: cache(z(7, 2, 16))),
    (ValueError, r"v has shape \[7, 2, 16\] and k", lambda z: {"v": z(7, 2, 16)}),
    (ValueError, "with kv_offsets it must be packed", lambda z: {"kv_offsets": ints(z, 3)}),
    (ValueError, r"kv_offsets has shape \[2\].*\[3\]", lambda z: cache(z(7, 2, 16)) | {"kv_offsets": ints(z, 2)}),
    (ValueError, "page_table is given without kv_lens", lambda z: {"page_table": ints(z, 2, 3)}),
    (ValueError, "page_table and kv_offsets are both given", lambda z: paged(z) | {"kv_offsets": ints(z, 3)}),
    (ValueError, r"with page_table it must be \[pages,", lambda z: paged(z) | cache(z(7, 2, 16))),
    (ValueError, "a page must hold at least one key", lambda z: paged(z) | cache(z(9, 0, 2, 16))),
    (ValueError, r"page_table has shape \[3, 2\].*\[2, max_pages", lambda z: paged(z) | {"page_table": ints(z, 3, 2)}),
    (ValueError, r"page_table has shape \[2\]", lambda z: paged(z) | {"page_table": ints(z, 2)}),
    (TypeError, "page_table has type bf16", lambda z: paged(z) | {"page_table": z(2, 3)}),
    (ValueError, "overlaps page_table", lambda z: paged(z) | over(z, "page_table", (2, 3))),
    (ValueError, "overlaps kv_offsets", lambda z: cache(z(7, 2, 16)) | over(z, "kv_offsets", (3,))),
    (ValueError, "softcap is 0", lambda z: {"softcap": 0}),
    (ValueError, "softcap is -30", lambda z: {"softcap": -30.0}),
    (ValueError, "softcap is inf", lambda z: {"softcap": math.inf}),
    (ValueError, "softcap is nan", lambda z: {"softcap": math.nan}),
    (TypeError, "softcap is of type torch.Tensor", lambda z: {"softcap": z()}),
    (ValueError, "tuning.cluster is 3", lambda z: {"tuning": sb.Tuning(cluster=3)}),
    (ValueError, "tuning.split is -1", lambda z: {"tuning": sb.Tuning(split=-1)}),
    (TypeError, "causal is of type int", lambda z: {"causal": 1}),
    (TypeError, "window is of type int", lambda z: {"window": 128}),
    (ValueError, r"window is \(1, 2, 3\)", lambda z: {"window": (1, 2, 3)}),
    (TypeError, r"window\[1\] is of type float", lambda z: {"window": (1, math.inf)}),
    (ValueError, "left side is -1", lambda z: {"window": (-1, 0)}),
    (ValueError, "align is 'left'; it must be 'bottom_right' or 'top_left'", lambda z: {"align": "left"}),
    (TypeError, "align is of type NoneType", lambda z: {"align": None}),
    (ValueError, "scale is nan", lambda z: {"scale": math.nan}),
    (ValueError, r"sinks has shape \[2\]; it must be \[4\]", lambda z: {"sinks": z(2)}),
    (TypeError, "q_lens is of type list", lambda z: {"q_lens": [5, 5]}),
    (TypeError, "kv_lens has type f32", lambda z: {"kv_lens": z(2, dtype=F32)}),
    (TypeError, "q_starts has type int16", lambda z: {"q_starts": z(2, dtype=torch.int16)}),
    (ValueError, r"kv_starts has shape \[3\]", lambda z: {"kv_starts": z(3, dtype=torch.int32)}),
    (ValueError, r"kv_positions has shape \[2, 1\]", lambda z: {"kv_positions": z(2, 1, dtype=torch.int64)}),
    (TypeError, "out_scale is of type str; it must be a number or an array", lambda z: {"out_scale": "2"}),
    (ValueError, r"out_scale has shape \[2\]", lambda z: {"out_scale": z(2, dtype=F32)}),
    (TypeError, "return_lse is of type str", lambda z: {"return_lse": "yes"}),
    (TypeError, "return_amax is of type NoneType", lambda z: {"return_amax": None}),
    (ValueError, "out at .* overlaps q", lambda z: dict.fromkeys(["q", "out"], z(2, 5, 4, 16))),
]

QUANTIZE = [
    (ValueError, "format 'int8' is unknown", lambda z: {"format": "int8"}),
    (TypeError, "format is of type dtype", lambda z: {"format": E4M3}),
    (TypeError, "x has type e4m3", lambda z: {"x": z(4, dtype=E4M3)}),
    (ValueError, "axis is 2", lambda z: {"axis": 2}),
    (TypeError, "axis is of type NoneType", lambda z: {"axis": None}),
    (ValueError, "scale is 0", lambda z: {"scale": 0}),
    (ValueError, r"scale has shape \[4\]", lambda z: {"scale": z(4, dtype=F32)}),
    (ValueError, "element is 'e3m4'", lambda z: {"element": "e3m4"}),
    (ValueError, "element is 'e5m2'; format mxfp4 has E2M1", lambda z: {"format": "mxfp4", "element": "e5m2"}),
    (ValueError, r"x has shape \[4, 7\]; format nvfp4 .* even", lambda z: {"format": "nvfp4", "x": z(4, 7)}),
    (ValueError, r"x has shape \[\]; format mxfp8 needs an axis", lambda z: {"format": "mxfp8", "x": z()}),
    (ValueError, "format fp8_128x128 needs two axes", lambda z: {"format": "fp8_128x128", "x": z(8)}),
    (ValueError, "axis is 0.*last two", lambda z: {"format": "fp8_128x128", "x": z(2, 4, 8), "axis": 0}),
    (ValueError, "axis is -3.*from -2 to 1", lambda z: {"format": "mxfp4", "axis": -3}),
    (ValueError, "a scale is given for format fp8_row", lambda z: {"format": "fp8_row", "scale": 1.0}),
    (ValueError, "the given scale is -1", lambda z: {"format": "nvfp4", "scale": -1.0}),
]


def nvfp4(z, **changes):
    return {
        "format": "nvfp4",
        "data": z(4, 20, dtype=U8),
        "scale": z(4, 3, dtype=E4M3),
        "global_scale": z(dtype=F32),
    } | changes


DEQUANTIZE = [
    (
        ValueError,
        r"x.scale has shape \[4, 1\]; for mxfp8 .*\[4, 40\].* must be \[4, 2\]",
        lambda z: {"scale": z(4, 1, dtype=U8)},
    ),
    (ValueError, r"along axis 0 it must be \[1, 40\]", lambda z: {"axis": 0}),
    (ValueError, r"must be \[4, 1\]", lambda z: {"format": "fp8_row", "scale": z(4, dtype=F32)}),
    (ValueError, r"must be \[1, 1\]", lambda z: {"format": "fp8_128x128", "scale": z(4, 1, dtype=F32)}),
    (ValueError, r"\[4, 40\].* must be \[4, 3\]", lambda z: nvfp4(z, scale=z(4, 2, dtype=E4M3))),
    (TypeError, "x.scale has type f32; format mxfp8 needs uint8 or e8m0", lambda z: {"scale": z(4, 2, dtype=F32)}),
    (TypeError, "x.scale has type uint8; format fp8_1x128 needs f32", lambda z: {"format": "fp8_1x128"}),
    (TypeError, "x has type uint8; format mxfp8 needs e4m3 or e5m2", lambda z: {"data": z(4, 40, dtype=U8)}),
    (TypeError, "x has type e4m3; format mxfp4 needs uint8 or e2m1x2", lambda z: {"format": "mxfp4"}),
    (ValueError, "axis is 2; for x of shape", lambda z: nvfp4(z, axis=2)),
    (TypeError, "x.axis is of type float", lambda z: {"axis": 1.0}),
    (ValueError, "x has no global_scale", lambda z: nvfp4(z, global_scale=None)),
    (ValueError, r"x.global_scale has shape \[2\]", lambda z: nvfp4(z, global_scale=z(2, dtype=F32))),
    (ValueError, "x has format mxfp8 and a global_scale", lambda z: {"global_scale": z(dtype=F32)}),
]


def each_of(table):
    return pytest.mark.parametrize(("error", "message", "changes"), table, ids=[row[1] for row in table])


@pytest.fixture
def z(device):
    return lambda *shape, dtype=BF16: torch.zeros(shape, dtype=dtype, device=device)


def assert_refused(operator, arguments, out, error, message):
    with pytest.raises(error, match=message):
        operator(**{"out": out} | arguments)
    assert (bits(out) == POISON).all()


@each_of(GEMM)
def test_gemm(device, z, error, message, changes):
    out = Guarded((4, 8), BF16, device).tensor
    assert_refused(sb.gemm, {"a": z(4, 16), "b": z(8, 16)} | changes(z), out, error, message)


@each_of(ATTENTION)
def test_attention(device, z, error, message, changes):
    good = {"q": z(2, 5, 4, 16), "k": z(2, 7, 2, 16), "v": z(2, 7, 2, 16)}
    assert_refused(sb.attention, good | changes(z), Guarded((2, 5, 4, 16), BF16, device).tensor, error, message)


@each_of(QUANTIZE)
def test_quantize(z, error, message, changes):
    with pytest.raises(error, match=message):
        sb.quantize(**{"x": z(4, 8), "format": "fp8_tensor"} | changes(z))


@each_of(DEQUANTIZE)
def test_dequantize(z, error, message, changes):
    good = {"data": z(4, 40, dtype=E4M3), "scale": z(4, 2, dtype=U8), "format": "mxfp8"}
    with pytest.raises(error, match=message):
        sb.Quantized(**good | changes(z)).dequantize()


@pytest.mark.parametrize("format", ["fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"])
def test_operators_refuse_formats_that_they_do_not_compute(format):
    plain = torch.zeros(1, 1, 1, 32, dtype=BF16)
    x = sb.quantize(plain, format)
    if format != "mxfp8":
        with pytest.raises(sb.UnsupportedError, match=f"q has format {format}; this operator takes"):
            sb.attention(x, x, x)
    with pytest.raises(sb.UnsupportedError, match=f"a has format {format} and b has type bf16; ") as caught:
        sb.gemm(x, plain)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.gpu
@pytest.mark.parametrize("argument", ["b", "bias", "out"])
def test_a_host_tensor_beside_gpu_operands(argument):
    shapes = {"a": (4, 16), "b": (8, 16), "bias": (8,), "out": (4, 8)}
    arguments = {key: torch.zeros(shape, dtype=BF16, device="cuda") for key, shape in shapes.items()}
    with pytest.raises(ValueError, match=f"{argument} is on cpu; it must be on cuda:0"):
        sb.gemm(**arguments | {argument: arguments[argument].cpu()})


@pytest.mark.gpu
def test_tunings_that_do_not_exist():
    x = torch.zeros(1, 8, 8, 8, dtype=BF16, device="cuda")
    out = Guarded(x.shape, BF16, "cuda").tensor
    assert_refused(sb.gemm, {"a": x, "b": x, "tuning": sb.Tuning(block_m=64, block_n=7)}, out, ValueError, "64x7")
