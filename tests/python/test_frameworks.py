"""NumPy, JAX and CuPy get their own kind of array back, with the bits that PyTorch gets."""

import contextlib
import sys
import types
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits as sb
from calls import calls
from samebits import _frameworks
from support import (
    BF16,
    E4M3,
    F16,
    FP8,
    assert_same_bits,
    bits,
    indices,
    normal,
    random_operand,
    run_python,
)


def to_numpy(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return bits(tensor.cpu()).numpy().view(getattr(ml_dtypes, dtype, dtype))


def to_torch(array):
    if isinstance(array, tuple):
        return tuple(map(to_torch, array))
    integer = f"i{array.itemsize}"
    host = array.view(integer).get() if hasattr(array, "get") else np.array(array).view(integer)
    return torch.from_numpy(host).view(getattr(torch, array.dtype.name))


@dataclass
class Framework:
    device: str
    array_type: type
    from_numpy: Any

    def __call__(self, x):
        if isinstance(x, sb.Quantized):
            return sb.Quantized(self(x.data), self(x.scale), x.format)
        return self.from_numpy(to_numpy(x))


def load(which):
    if which == "numpy":
        return Framework("cpu", np.ndarray, np.array)
    if which == "cupy":
        cupy = pytest.importorskip("cupy")
        return Framework("cuda", cupy.ndarray, lambda x: cupy.asarray(x.view(f"i{x.itemsize}")).view(x.dtype))
    jax = pytest.importorskip("jax")
    device = which.removeprefix("jax_")
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs a JAX that can use the GPU")
    return Framework(device, jax.Array, lambda x: jax.device_put(x, place))


JAX = ["jax_cpu", pytest.param("jax_cuda", marks=pytest.mark.gpu)]
MUTABLE = ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("which", MUTABLE + JAX)
def test_operators(which):
    """One test for each framework, since starting one on a GPU takes seconds."""
    convert = load(which)
    device = convert.device

    def check(results, expected, what):
        assert all(isinstance(result, convert.array_type) for result in results), what
        assert_same_bits(to_torch(results), expected, what)

    for dtype in (BF16, F16, E4M3):
        a, b = random_operand((2, 33, 75), dtype, device, 1), random_operand((40, 75), dtype, device, 2)
        bias = normal((40,), device, 3)
        check((sb.gemm(convert(a), convert(b), bias=convert(bias)),), (sb.gemm(a, b, bias=bias),), f"gemm in {dtype}")

        q, lens = random_operand((2, 33, 2, 128), dtype, device, 1), indices([20, 33], device)
        options = {"causal": True, "return_lse": True, "return_amax": True}
        results = sb.attention(*[convert(q)] * 3, kv_lens=convert(lens), **options)
        check(results, sb.attention(q, q, q, kv_lens=lens, **options), f"attention in {dtype}")

    if which == "cupy":
        with pytest.raises(TypeError, match="float8_e5m2, and CuPy has no FP8 types"):
            sb.quantize(convert(bias), "fp8_tensor", element="e5m2")
        return
    xs = [normal((5, 9), device, seed).to(BF16) for seed in (1, 2)]
    for x, got in [(x, sb.quantize(convert(x), "fp8_tensor", element="e5m2")) for x in xs]:
        expected = sb.quantize(x, "fp8_tensor", element="e5m2")
        check(
            (got.data, got.scale, got.dequantize()), (expected.data, expected.scale, expected.dequantize()), "quantize"
        )


@pytest.mark.parametrize("which", MUTABLE + JAX)
def test_every_operator(which):
    convert = load(which)
    for name, call in calls(convert.device).items():
        theirs, expected = call.converted(convert), call.converted(torch.clone).run()
        written = [it for it in call.written if it != "state" or call.arguments.get("update_state", True)]
        if which.startswith("jax") and written:
            with pytest.raises(TypeError, match=rf"({'|'.join(written)})\S* is .*immutable"):
                theirs.run()
        elif which == "cupy" and not written and any(result.dtype in FP8 for result in expected):
            with pytest.raises(TypeError, match="CuPy has no FP8 types"):
                theirs.run()
        else:
            results = theirs.run()
            assert all(isinstance(result, convert.array_type) for result in results), name
            assert_same_bits(to_torch(results), expected, name)


@pytest.mark.parametrize("name", ["gdn_decode", "gdn_prefill", "causal_conv1d"])
def test_jax_may_read_a_state_but_not_update_it(name):
    call = calls("cpu")[name]
    call.arguments.pop("snapshots", None)
    theirs = call.converted(load("jax_cpu"))
    with pytest.raises(TypeError, match=r"state is .*writable.*immutable"):
        theirs.run()
    call.arguments["update_state"] = theirs.arguments["update_state"] = False
    assert_same_bits(to_torch(theirs.run()), call.run())


@pytest.mark.parametrize("which", MUTABLE)
def test_views_and_out(which):
    convert = load(which)
    a, b = random_operand((24, 64), BF16, convert.device, 1), random_operand((32, 40), BF16, convert.device, 2)
    whole = convert(torch.zeros(24, 48, dtype=BF16))
    out = whole[::-1, 8:]
    assert sb.gemm(convert(a)[::-1, ::-2], convert(b).T, out=out) is out
    assert_same_bits(to_torch(whole), torch.nn.functional.pad(sb.gemm(a.flip(1)[:, ::2], b.T), (8, 0)))


class LikeCuPy(np.ndarray):
    """A host array with CuPy's two faults, so that they are tested without a GPU too."""

    device = contextlib.nullcontext()

    def __dlpack__(self, *, stream, max_version):
        wrong = np.lib.stride_tricks.as_strided(self, strides=[stride % 2**62 for stride in self.strides])
        return wrong.__dlpack__(max_version=max_version)

    @classmethod
    def empty(cls, shape, dtype):
        if "float8" in np.dtype(dtype).name:
            raise ValueError("Unsupported dtype")
        return cls(shape, dtype)


def test_cupys_faults_are_handled(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=LikeCuPy, empty=LikeCuPy.empty))
    monkeypatch.setattr(_frameworks, "_ADAPTERS", _frameworks._ADAPTERS[::-1])  # or it would count as NumPy's
    x = to_numpy(normal((6, 16), "cpu", 1).to(BF16)).view(LikeCuPy)
    backwards = x[::-1, ::-2]
    assert_same_bits(to_torch(sb.gemm(backwards, backwards)), to_torch(sb.gemm(backwards.copy(), backwards.copy())))
    with pytest.raises(TypeError, match="float8_e4m3fn, and CuPy has no FP8 types"):
        sb.quantize(x, "fp8_tensor")
    odd = np.ones((2, 4), "f2,u1")["f0"].view(LikeCuPy)
    with pytest.raises(ValueError, match=r"a can't be read.*not all multiples of 2"):
        sb.gemm(odd, odd)


@pytest.mark.gpu
def test_cupy_calls_run_on_its_current_stream():
    convert, cupy = load("cupy"), pytest.importorskip("cupy")
    a = random_operand((64, 75), F16, "cuda", 1)
    expected, source, late = sb.gemm(a, a), convert(a), convert(torch.zeros_like(a))
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(10**8)
        late.data.copy_from_device_async(source.data, source.nbytes, stream)
        out = sb.gemm(late, late)
    stream.synchronize()
    assert_same_bits(to_torch(out), expected)


@pytest.mark.parametrize("which", JAX)
def test_jax_work_is_ordered_around_a_call(which):
    """Each input is still being computed when it is passed, and is dropped at once; each result is used at once."""
    convert = load(which)
    size = 4096 if convert.device == "cuda" else 128
    x, weight = (random_operand((size, size), BF16, convert.device, seed) for seed in (1, 2))
    jax_x, jax_weight = convert(x), convert(weight)
    for _ in range(6):
        jax_x = sb.gemm(-jax_x, jax_weight, alpha=size**-0.5).T
        x = sb.gemm(-x, weight, alpha=size**-0.5).T.contiguous()
    assert_same_bits(to_torch(jax_x), x)


def test_jax_refuses_out_and_tracers():
    x = load("jax_cpu")(torch.ones(8, 8, dtype=BF16))
    with pytest.raises(TypeError, match=r"out is .*immutable"):
        sb.gemm(x, x, out=x + 1)
    with pytest.raises(ValueError, match=r"a can't be read.*outside jax\.jit"):
        pytest.importorskip("jax").jit(sb.gemm)(x, x)


def test_jax_needs_its_64_bit_mode_for_a_64_bit_result():
    x = load("jax_cpu")(torch.arange(8.0))
    with pytest.raises(TypeError, match=r"int64.*jax_enable_x64"):
        sb.top_k(x, 2)
    with pytest.importorskip("jax").enable_x64(True):
        assert sb.top_k(x, 2)[1].tolist() == [7, 6]


def test_a_read_only_array_is_an_input_but_no_output():
    x = np.broadcast_to(np.ones(8, ml_dtypes.bfloat16), (8, 8))
    out = sb.gemm(x, x)
    assert (out == 8).all()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        sb.gemm(x, x, out=out)


def test_numpy_scalars_serve_as_numbers_and_scales():
    x = sb.Quantized(np.ones((2, 4), ml_dtypes.float8_e4m3fn), np.float32(0.5), "fp8_tensor")
    assert (sb.gemm(x, x, alpha=np.float32(3), tuning=sb.Tuning(max_sms=np.int64(1))) == 3).all()


@pytest.mark.parametrize("dtype", [np.float32, np.dtype("float16"), ml_dtypes.bfloat16, "bfloat16"], ids=str)
def test_out_dtype_spellings(dtype):
    x = np.ones((2, 4), np.float16)
    assert sb.gemm(x, x, out_dtype=dtype).dtype == dtype


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.ones((2, 4), ">f2"), id="byte_swapped"),
        pytest.param(np.ones((2, 4), ml_dtypes.float8_e4m3fnuz), id="another_fp8"),
        pytest.param(np.ones((2, 4), "f2,u1")["f0"], id="stride_of_3_bytes"),
        pytest.param(np.ones(17, np.uint8)[1:].view(np.float16).reshape(2, 4), id="odd_address"),
    ],
)
def test_numpy_layouts_that_would_be_misread_are_refused(array):
    with pytest.raises((ValueError, TypeError), match=r"^a "):
        sb.gemm(array, array)


class Foreign:
    """An array of a framework that samebits doesn't know."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


class ForeignWithNamespace(Foreign):
    device = "cpu"

    def __array_namespace__(self):
        return self

    float16 = np.float16

    def empty(self, shape, *, dtype, device):
        return ForeignWithNamespace(np.empty(shape, dtype, device=device))


def test_any_host_array_with_dlpack():
    x, out = np.ones((2, 4), np.float16), np.zeros((2, 2), np.float16)
    sb.gemm(Foreign(x), Foreign(x), out=Foreign(out))
    assert (out == 4).all()
    result = sb.gemm(ForeignWithNamespace(x), Foreign(x))
    assert isinstance(result, ForeignWithNamespace)
    assert (np.from_dlpack(result) == 4).all()
    with pytest.raises(TypeError, match="pass out"):
        sb.gemm(Foreign(x), Foreign(x))


@pytest.mark.gpu
def test_a_gpu_array_with_an_unknown_stream_is_refused():
    x = Foreign(torch.ones(8, 8, dtype=F16, device="cuda"))
    with pytest.raises(ValueError, match=r"a can't be read.*from_dlpack"):
        sb.gemm(x, x)


def test_no_framework_is_imported_for_the_caller():
    script = """
import samebits
loaded = lambda: [name for name in ("numpy", "ml_dtypes", "torch", "jax", "cupy") if name in sys.modules]
print(loaded())
import numpy
samebits.gemm(*[numpy.ones((2, 2), "float16")] * 2)
print(loaded())
"""
    assert run_python(script).splitlines() == ["[]", "['numpy']"]
