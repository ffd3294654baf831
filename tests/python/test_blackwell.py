"""The tcgen05 back end without a GPU: what it refuses, and what fails to compile. tests/cpp emulates its kernels."""

import json
import os
import re

import pytest

import samebits as sb
from samebits import runtime
from support import run_python

# Each target, and the portable one that its GPU runs without the opt-in.
TARGETS = {"sm_100a": "sm_100", "sm_103a": "sm_103", "sm_107a": "sm_103"}
PRODUCTS = re.compile(r"(?:gemm|attention)_(sm\d+)_")


def spec(*shape, dtype="bfloat16"):
    return sb.ArraySpec(shape, dtype)


def ints(*shape):
    return spec(*shape, dtype="int32")


PREFILL, DECODE, CACHE = spec(1, 300, 4, 128), spec(1, 1, 4, 128), spec(8, 64, 4, 128)
FP8_CACHE = spec(1, 300, 4, 128, dtype="float8_e4m3fn")
X, W = spec(300, 256), spec(512, 256)

# Calls that must agree with another of their kind: those that have a tcgen05 kernel, and those that lack one.
TAKEN = {
    "prefill": (sb.attention, (PREFILL, PREFILL, PREFILL), {"causal": True}),
    "decode": (sb.attention, (DECODE, PREFILL, PREFILL), {"causal": True}),
    "dense": (sb.gemm, (X, W), {"activation": "swiglu"}),
    "grouped": (sb.grouped_gemm, (X, spec(4, 512, 256), ints(5)), {"activation": "swiglu"}),
}
LACKED = {
    "paged decode": (sb.attention, (DECODE, CACHE, CACHE), {"page_table": ints(1, 5), "kv_lens": ints(1)}),
    "FP8 cache": (sb.attention, (DECODE, FP8_CACHE, FP8_CACHE), {}),
    "wide heads": (sb.attention, [spec(1, 16, 2, 256)] * 3, {}),
    "kept pre-activation": (sb.gemm_forward, (X, W), {"activation": "swiglu"}),
}


def families(call, arch):
    function, arguments, options = call
    kernels = runtime.plan(function, *arguments, **options, arch=arch).kernels
    return {found[1] for kernel in kernels if (found := PRODUCTS.match(kernel.name))}


@pytest.mark.parametrize(("arch", "default"), TARGETS.items())
def test_calls_that_must_agree_never_go_to_different_back_ends(arch, default):
    for name, call in TAKEN.items():
        assert families(call, arch) == {"sm100"}, name
    for function, arguments, options in LACKED.values():
        assert re.search(
            rf"has no kernel for {arch} \(.*\); it runs on sm_90a, on the portable back end and on the CPU\. "
            "To run it on that GPU, unset SAMEBITS_ALLOW_UNTESTED$",
            sb.supports(function, *arguments, **options, arch=arch).reason,
        )
    for name, call in (TAKEN | LACKED).items():
        assert families(call, default) == {"sm80"}, name


def changed(prefix, **fields):
    """sm_107a's first kernel of that name, with other numbers. Without MMAs of double K, any NVRTC can compile it."""
    kernel = next(each for each in runtime.representative_kernels("sm_107a") if each.name.startswith(prefix))
    expression = kernel.expression
    for field, value in fields.items():
        expression, count = re.subn(rf"\.{field} = \d+", f".{field} = {value}", expression)
        assert count == 1
    return kernel._replace(expression=expression)


# 327 KiB is what sm_107 has in its oversized mode. The GEMM's stages grow to fill their budget.
@pytest.mark.parametrize(
    ("prefix", "fields", "message"),
    [
        ("attention_sm100_bf16", {"shared_kib": 200}, r"architecture's budget.*Budget=204800"),
        ("gemm_sm100_bf16", {"block_n": 256, "shared_kib": 327}, r"a descriptor's reach.*End=294912, Reach=261120"),
    ],
)
def test_a_layout_that_is_too_large_fails_to_compile_with_the_numbers(prefix, fields, message):
    with pytest.raises(RuntimeError, match=f"(?s){message}"):
        runtime.compile(changed(prefix, **fields), "sm_100a")


def test_an_mma_of_double_k_fails_to_compile_for_blackwell():
    with pytest.raises(RuntimeError, match="only sm_107 has MMAs of double K"):
        runtime.compile(changed("attention_sm100_e4m3_e4m3"), "sm_103a")


# `make test-latest` names the oldest NVRTC and the newest.
@pytest.mark.parametrize("path", os.environ.get("SAMEBITS_TEST_NVRTCS", "").split(os.pathsep))
def test_an_nvrtc_that_is_too_old_for_sm_107_is_told_the_version_needed(path):
    script = """
import json, samebits as sb
kernel = next(each for each in sb.runtime.representative_kernels("sm_107a") if each.name.startswith("repack"))
try:
    outcome = "compiled" if sb.runtime.compile(kernel, "sm_107a").cubin else "empty"
except sb.UnsupportedError as error:
    outcome = str(error)
print(json.dumps([sb.runtime.info().nvrtc.version, outcome]))
"""
    version, outcome = json.loads(run_python(script, SAMEBITS_NVRTC=path or runtime.info().nvrtc.path))
    if tuple(map(int, version.split("."))) >= (13, 4):
        assert outcome == "compiled"
    else:
        assert re.search(rf"10\.7 \(Rubin\) need NVRTC 13\.4 or newer, but .* is version {version}: ", outcome)
        assert "SAMEBITS_NVRTC" in outcome
