"""Each path that the row operators and scan take on the portable back end, against the CPU back end.

The long rows are more than 99 KiB of shared memory hold, so a block caches a part and reads the rest again.
"""

import pytest
import torch

import emulation
import samebits as sb
from row_support import present
from scan_support import F64, PIECE, keys_of, random_input, random_offsets
from support import BF16, F32, Guarded, assert_same_bits, assert_within, laid_out, moved, normal

needs_emulation = pytest.mark.skipif(not emulation.active(), reason="needs --emulate")
pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=[pytest.mark.emulate, needs_emulation]),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize]),
    ],
)
LONG = 52_000


def on_both(operator, *args, **options):
    """The results on the arguments' GPU, which may be the emulated one, and those of the CPU back end."""
    with emulation.uncompared():
        got = operator(*args, **options)
    options = {key: moved(x, "cpu") for key, x in options.items() if key != "out"}
    with emulation.real_cpu():
        return present(got), present(operator(*(moved(x, "cpu") for x in args), **options))


def assert_has_the_cpus_bits(operator, *args, **options):
    __tracebackhide__ = True
    assert_same_bits(*on_both(operator, *args, **options), operator.__name__)


def assert_near_the_cpus(operator, *args, **options):
    """For the gradients that take approximate functions from the GPU. They must be in FP32."""
    __tracebackhide__ = True
    for got, expected in zip(*on_both(operator, *args, **options), strict=True):
        assert_within(got.cpu(), expected.double(), 2e-6 * expected.abs().max())


@pytest.mark.parametrize("length", [128, 2880, LONG])
def test_a_norm_by_each_team(device, length):
    x = normal((3, length), device, 0).to(BF16)
    assert_has_the_cpus_bits(sb.rms_norm, x, x[0], tuning=sb.Tuning(max_sms=2))


@pytest.mark.parametrize(("operator", "length"), [("softmax", LONG), ("log_softmax", LONG + 1)])
def test_a_softmax_of_aligned_and_odd_rows(device, operator, length):
    assert_has_the_cpus_bits(getattr(sb, operator), (3 * normal((2, length), device, 0)).to(BF16), temperature=0.7)


@pytest.mark.parametrize("k", [20, 1500], ids=["shortlist", "radix_select"])
def test_top_k(device, k):
    assert_has_the_cpus_bits(sb.top_k, normal((1, LONG), device, 0).to(BF16), k)


@pytest.mark.parametrize(
    "options",
    [{"top_k": 40, "top_p": 0.9, "return_logprobs": True}, {"top_p": 0.9}, {"top_k": 2000, "top_p": 0.8}],
    ids=["shortlist", "histogram", "radix_select"],
)
def test_sample(device, options):
    logits = (2 * normal((2, LONG), device, 0)).to(BF16)
    assert_has_the_cpus_bits(sb.sample, logits, torch.arange(2, device=device), 5, **options)


def test_a_softmaxs_gradient(device):
    grad, x = (normal((2, LONG // 2), device, seed).to(BF16) for seed in range(2))
    assert_near_the_cpus(sb.softmax_backward, grad, x, out_dtype=F32)


def test_a_norms_gradient_whose_ring_has_one_stage(device):
    grad, x, other = (normal((2, 8200), device, seed) for seed in range(3))
    assert_near_the_cpus(sb.rms_norm_backward, grad, x, x[0], grad_residual=other)


SCANS = {
    "packed": ((40, 300), BF16, F32, {}),
    "chained": ((2, 3 * PIECE + 5), F32, F32, {"reverse": True}),
    "widened_segments": ((2 * PIECE + 7,), F32, F64, {"offsets": random_offsets(2 * PIECE + 7, 3000)}),
    "largest_layout": ((PIECE + 9,), torch.int16, torch.int64, {"keys": keys_of(random_offsets(PIECE + 9, 900))}),
}


@pytest.mark.parametrize(("shape", "dtype", "out_dtype", "options"), SCANS.values(), ids=SCANS)
def test_scan(device, shape, dtype, out_dtype, options):
    options = {key: moved(x, device) for key, x in options.items()}
    for layout in "dense", "misaligned":
        x = laid_out(random_input(shape, dtype).to(device), layout)
        out = Guarded(shape, out_dtype, device, layout)
        assert_has_the_cpus_bits(sb.scan, x, out=out.tensor, out_dtype=out_dtype, **options)
        out.assert_guards_intact()
