"""`supports`, `runtime.plan` and a caller's own workspace."""

import functools
import inspect

import numpy as np
import pytest
import torch

import samebits as sb
from calls import arrays, calls
from support import BF16, assert_same_bits, indices, normal

CALLS = calls("cpu")
TAKE_A_WORKSPACE = [name for name, call in CALLS.items() if "workspace" in inspect.signature(call.function).parameters]


def spec(*shape, dtype="bfloat16"):
    return sb.ArraySpec(shape, dtype)


@pytest.mark.parametrize("name", CALLS)
def test_asking_about_a_call_writes_nothing(name):
    call = CALLS[name].converted(torch.clone)
    assert sb.supports(call.function, **call.arguments)
    written = (arrays(tuple(each.arguments[name] for name in call.written)) for each in (call, CALLS[name]))
    assert_same_bits(*written)


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors_plan_as_real_ones_do_and_give_their_shapes(name):
    call = CALLS[name].converted(torch.clone)
    meta, results = call.converted(lambda x: x.to("meta")), []
    planned = sb.runtime.plan(lambda: results.extend(meta.run()))
    assert planned.kernels == sb.runtime.plan(call.function, **call.arguments).kernels != []
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in call.run()]


def test_the_reason_is_the_message_of_the_call():
    x = normal((4, 8), "cpu", 0).to(BF16)
    for options in {"bias": x[0]}, {"out_dtype": "int32"}, {"out": x[:, :4]}:
        with pytest.raises((TypeError, ValueError)) as caught:
            sb.gemm(x, x, **options)
        support = sb.supports(sb.gemm, x, x, **options)
        assert not support
        assert support.reason == str(caught.value)


def test_an_architecture_is_asked_without_a_gpu():
    wide = [spec(1, 16, 2, 256)] * 3
    assert sb.supports(sb.attention, *wide)
    reason = sb.supports(sb.attention, *wide, arch="sm_100a").reason
    assert "head dimension over 128" in reason
    assert "no kernel for sm_100a (B200, GB200); it runs on sm_90a" in reason
    with pytest.raises(sb.UnsupportedError, match="over 128"):
        sb.runtime.plan(sb.attention, *wide, arch="sm_100a")

    tuning = sb.Tuning(block_m=64, block_n=64)
    assert sb.supports(sb.gemm, spec(8, 64), spec(64, 64), tuning=tuning)
    assert (
        "must be one of 128x256"
        in sb.supports(sb.gemm, spec(8, 64), spec(64, 64), tuning=tuning, arch="sm_100a").reason
    )
    assert "sm_1" in sb.supports(sb.gemm, spec(8, 64), spec(64, 64), arch="sm_1").reason


def test_a_function_of_several_calls_is_planned_whole():
    def layer(x, weight):
        return sb.rms_norm(sb.gemm(sb.quantize(x, "fp8_tensor"), weight))

    weight = sb.Quantized(spec(64, 128, dtype="float8_e4m3fn"), spec(dtype="float32"), "fp8_tensor")
    planned = sb.runtime.plan(layer, spec(3, 128), weight)
    assert {kernel.name.split("_")[0] for kernel in planned.kernels} == {"quantize", "gemm", "rms"}
    assert planned.workspace_bytes == 1024


def test_arrays_without_memory_never_reach_a_real_call():
    with pytest.raises(TypeError, match=r"x is of type .*ArraySpec"):
        sb.softmax(spec(4, 8))
    with pytest.raises(ZeroDivisionError):
        sb.supports(lambda: 1 / 0)
    assert sb.softmax(np.zeros(2, np.float32)).tolist() == [0.5, 0.5]  # the failed question is over


@pytest.mark.parametrize("name", TAKE_A_WORKSPACE)
def test_a_callers_workspace_of_the_planned_size_serves(name, device):
    call = calls(device)[name]
    size = sb.runtime.plan(call.function, **call.arguments).workspace_bytes
    memory = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device=device)
    got = call.converted(torch.clone).run(functools.partial(call.function, workspace=memory[:size]))
    assert_same_bits(got, call.converted(torch.clone).run())
    assert (memory[size:] == 0xFF).all()


def test_a_bad_workspace_is_refused(device):
    x = normal((3, 16), device, 0)
    with pytest.raises(ValueError, match=r"workspace has shape \[512\] and strides \[2\]; it must be dense"):
        sb.quantize(x, "fp8_tensor", workspace=indices([0] * 1024, device)[::2])
    if device != "cpu":
        with pytest.raises(ValueError, match="workspace has 16 bytes; this call needs 1024"):
            sb.quantize(x, "fp8_tensor", workspace=x.new_empty(16, dtype=torch.uint8))
        with pytest.raises(ValueError, match="workspace is on cpu"):
            sb.quantize(x, "fp8_tensor", workspace=torch.empty(1024))
