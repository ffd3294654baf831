"""rms_norm, activation, the softmaxes and top_k: their values, their order of arithmetic, and their promises."""

import functools
import math

import numpy as np
import pytest
import torch

import samebits as sb
from row_support import cases, replayed
from samebits import reference
from support import (
    BF16,
    F16,
    F32,
    assert_same_bits,
    assert_within,
    normal,
    relative_error,
    run_python,
)

INF, NAN = math.inf, math.nan
GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)

# Every kind of team: some lanes, a warp, a block, and clusters that stash all of the row or a part. Odd lengths are
# read element by element.
LENGTHS = [
    (1, F32),
    (8, BF16),
    (37, F16, "sanitize"),
    (128, BF16, "sanitize"),
    (500, F32),
    (1001, BF16),
    (2880, BF16, "sanitize"),
    (4099, F32),
    (16384, F16),
    (20000, BF16, "sanitize"),
    (50257, BF16, "sanitize"),
    (151936, F32),
    (2**20, F32, "sanitize"),
]


def batch(length, dtype, device, seed=0, mean=0.0):
    """Enough rows for 4096 outputs, and a number that leaves the last warp part empty."""
    return normal((4096 // length + 2, length), device, seed, mean).to(dtype)


@cases("length,dtype", LENGTHS)
def test_rms_norm(device, length, dtype):
    x, weight = batch(length, dtype, device, mean=length % 2), normal((length,), device, 1).to(dtype)
    expected = reference.rms_norm(x, weight)
    assert_within(replayed(sb.rms_norm, x, weight), expected, 1e-6 * expected.abs())


@cases("length,dtype", LENGTHS)
def test_softmaxes(device, length, dtype):
    x = batch(length, dtype, device) * 3
    expected = reference.log_softmax(x, temperature=0.7)
    logs = replayed(sb.log_softmax, x, temperature=0.7, out_dtype=F32)
    assert_within(logs, expected, 3e-7 * (1 + expected.abs()))
    assert_within(replayed(sb.softmax, x, temperature=0.7), expected.exp(), 3e-7 * (2 - expected) * expected.exp())

    index = torch.randint(length, x.shape[:1], generator=torch.Generator().manual_seed(0)).to(device)
    picked = sb.log_softmax(x, temperature=0.7, index=index, out_dtype=F32)
    assert_same_bits(picked, logs.gather(1, index[:, None])[:, 0])


@cases("length,dtype", [(8192, F32), (20000, BF16), (20001, F16)])
def test_softmaxes_of_spans_at_different_levels(device, length, dtype):
    """Each span of 1024 is first weighed against its own largest entry."""
    x = normal((4, length), device, 0)
    x[0] += torch.linspace(-200, 20, length, device=device)
    x[1, : 3 * 1024] = x[1, -1024:] = -INF
    x[2, 5::2048] = 90  # the rest of these spans underflows
    x[3] *= 12  # and here a few entries do
    x = x.to(dtype)
    expected, logs = reference.log_softmax(x), replayed(sb.log_softmax, x, out_dtype=F32)
    assert torch.equal(logs == -INF, x == -INF)
    logs, expected = logs[x > -INF], expected[x > -INF]
    assert_within(logs, expected, 3e-7 * (1 + expected.abs()))


@pytest.mark.parametrize("length", [500, 2**20])
@pytest.mark.parametrize("mean", [0, 1])
def test_the_accuracy_limit(device, length, mean):
    x = batch(length, F32, device, mean=mean)[: 4096 // length + 1]
    logs = reference.log_softmax(x)
    assert relative_error(sb.rms_norm(x), reference.rms_norm(x)) < 2e-6
    assert relative_error(sb.softmax(x), logs.exp()) < 2e-6
    assert relative_error(sb.log_softmax(x), logs) < 2e-6
    assert relative_error(sb.activation(x, "gelu"), reference.activation(x, "gelu")) < 2e-6


@pytest.mark.parametrize("length", [500, 4099, 151936])
def test_a_sum_is_the_balanced_tree_of_the_manual(device, length):
    x = normal((16, length), "cpu", 0).exp().numpy()
    sums = np.pad(x * x, [(0, 0), (0, 2 ** math.ceil(math.log2(length)) - length)])
    while sums.shape[1] > 1:
        sums = sums[:, 0::2] + sums[:, 1::2]
    expected = x * (1 / np.sqrt(sums / np.float32(length) + np.float32(1e-6)))
    assert_same_bits(sb.rms_norm(torch.from_numpy(x).to(device)), torch.from_numpy(expected))


@cases(
    "length,dtype,other",
    [(128, BF16, BF16, "sanitize"), (2051, F16, F32), (4096, BF16, F32), (40000, BF16, BF16, "sanitize")],
)
def test_rms_norm_with_every_option(device, length, dtype, other):
    x, gate, residual = (batch(length, own, device, seed) for seed, own in enumerate([dtype, dtype, other]))
    weight = normal((length,), device, 3).to(other)
    options = {"eps": 0.25, "weight_offset": 1.0, "gate": gate}
    out, total = replayed(sb.rms_norm, x, weight, residual=residual, **options)
    assert_same_bits(total, (x.float() + residual).to(other))
    expected = reference.rms_norm(total, weight, **options)
    assert_within(out, expected, 2e-6 * (1 + expected.abs()))
    assert_same_bits(out, sb.rms_norm(total, weight, out_dtype=dtype, **options), "against two calls")

    sb.rms_norm(x, weight, residual=residual, residual_out=residual, out=x, **options)
    assert_same_bits((x, residual), (out, total), "in place")


@cases(
    "kind,length,dtype",
    [
        ("relu", 1, F16),
        ("gelu", 1001, F32),
        ("gelu_tanh", 64, BF16),
        ("silu", 40000, BF16),
        ("sigmoid", 1001, F32),
        ("softcap", 1001, F32),
        ("swiglu", 1536, BF16, "sanitize"),
        ("geglu", 24, F16, "sanitize"),
        ("geglu_tanh", 2056, F32),
        ("gpt-oss", 5760, BF16, "sanitize"),
        ("gpt-oss", 74, BF16, "sanitize"),
        ("gpt-oss", 40, F32),
    ],
)
def test_activation(device, kind, length, dtype):
    x, special = batch(length, dtype, device) * 4, {"gpt-oss": GPT_OSS, "softcap": sb.Activation("softcap", limit=3.0)}
    function = special.get(kind) or sb.Activation(kind)
    expected, up = reference.activation(x, function), reference.gate_and_up(x, function)[1]
    assert_within(replayed(sb.activation, x, function), expected, 1e-6 * expected.abs() + 1e-7 * abs(up))
    x[0, :4] = torch.tensor([NAN, INF, -INF, -0.0])[:length]
    replayed(sb.activation, x, function)


def test_activation_has_the_bits_of_gemms_epilogue():
    a, b = normal((5, 32), "cpu", 0).to(BF16), normal((24, 32), "cpu", 1).to(BF16)
    fused = sb.gemm(a, b, activation=GPT_OSS)
    assert_same_bits(sb.activation(sb.gemm(a, b, out_dtype=F32), GPT_OSS, out_dtype=BF16), fused)


@cases(
    "length,dtype,k",
    [
        (1, F32, 1),
        (32, BF16, 4, "sanitize"),
        (32, BF16, 32),
        (60, F16, 7),
        (128, F32, 8, "sanitize"),
        (512, BF16, 10),
        (512, F32, 10),
        (1001, F32, 32),
        (128, F32, 33),
        (1001, F16, 1001, "sanitize"),
        (50257, F16, 50),
        (151936, BF16, 1),
        (151936, BF16, 4096, "sanitize"),
        (151936, F32, 20),
        (2**20, F32, 1000),
    ],
)
def test_top_k(device, length, dtype, k):
    x = normal((7 if length < 2**20 else 5, length), device, 0).to(dtype)
    x[1] = x[1].round()  # many ties, and zeros of both signs
    x[-1] = 1 + x[-1] * 2e-3  # neighbours in rank differ only in their low bits
    x[2] = -INF
    x[3] = -x[3].abs() * 1e-6
    specials = torch.tensor([NAN, INF, -INF, -NAN, 0.0, -0.0], dtype=dtype, device=device)
    x[4, ::3] = specials[torch.arange(len(x[4, ::3])) % 6]
    expected = reference.top_k(x.cpu(), k)[1].to(device)
    values, indices = sb.top_k(x, k)
    assert_same_bits(indices, expected, "indices")
    assert_same_bits(
        values.view(torch.int8),
        x.view(torch.int8).view(*x.shape, -1)[torch.arange(len(x))[:, None], expected].flatten(1),
    )
    assert_same_bits(sb.top_k(x, k, index_dtype=torch.int32)[1], expected.int())


@pytest.mark.parametrize(("length", "dtype"), [(128, BF16), (2880, BF16), (151936, F32)])
def test_rows_that_are_not_finite(device, length, dtype):
    x = normal((6, length), device, 0).to(dtype)
    x[0, -1], x[1, 5], x[2], x[3, 1:], x[4, ::2], x[5] = NAN, INF, -INF, -INF, -INF, -0.0
    x[5, 3] = 0.0
    probabilities, logs = replayed(sb.softmax, x), replayed(sb.log_softmax, x, out_dtype=F32)
    assert probabilities[:3].isnan().all()
    assert logs[:3].isnan().all()
    assert (probabilities[3, 0], logs[3, 0]) == (1, 0)
    assert torch.equal(probabilities[3:] == 0, x[3:] == -INF)
    assert torch.equal(logs[3:] == -INF, x[3:] == -INF)
    normed = replayed(sb.rms_norm, x, torch.ones_like(x[0]))
    assert normed[0].isnan().all()
    assert (normed[5] == 0).all()


def test_each_row_has_its_own_temperature_and_index(device):
    x = normal((2, 6, 500), device, 0)
    x[:, 1, [7, 9]], x[..., 0] = 10.0, -INF
    temperatures = torch.tensor([0.5, 0.0, 3e38, -1.0, NAN, INF], device=device)
    out = replayed(sb.softmax, x, temperature=temperatures)
    for row in range(3):
        assert_same_bits(out[:, row], sb.softmax(x[:, row], temperature=float(temperatures[row])))
    assert torch.equal(out[:, 1], (x[:, 1] == 10) / 2)
    assert (out[:, 2, 1:] == 1 / 499).all()
    assert out[:, 3:].isnan().all()

    index = torch.tensor([[0, 499, -1, 500, 2**32, 3]], device=device)
    assert replayed(sb.log_softmax, x, index=index)[1].isnan().tolist() == [False, False, True, True, True, False]


def test_padding_on_the_right_changes_no_probability(device):
    x = normal((3, 500), device, 0)
    padded = torch.nn.functional.pad(x, (0, 151936 - 500), value=-INF)
    assert_same_bits(sb.softmax(padded)[:, :500], sb.softmax(x))


@functools.cache
def weight_of(length, device):
    return normal((length,), device, 9).to(BF16)


def every_operator(x, tuning=None):
    return (
        sb.rms_norm(x, weight_of(x.shape[-1], x.device.type), tuning=tuning),
        sb.activation(x, "swiglu", tuning=tuning),
        sb.softmax(x, tuning=tuning),
        sb.log_softmax(x, out_dtype=F32, tuning=tuning),
        *sb.top_k(x, 8, tuning=tuning),
        *sb.sample(x, 1, 2, top_k=40, top_p=0.9, return_logprobs=True, tuning=tuning),
    )


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (2, 0, 4)])
def test_empty_tensors(device, shape):
    x = torch.empty(shape, device=device)
    assert sb.rms_norm(x).shape == sb.softmax(x).shape == sb.activation(x, "relu").shape == shape
    assert sb.top_k(x, 0)[1].shape == (*shape[:-1], 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "length", [128, pytest.param(2880, marks=pytest.mark.sanitize), pytest.param(151936, marks=pytest.mark.sanitize)]
)
def test_any_number_of_sms(length):
    x = normal((300 if length == 128 else 9, length), "cuda", 0).to(BF16)
    expected = every_operator(x)
    for max_sms in (1, 2, 7, 16):
        assert_same_bits(every_operator(x, sb.Tuning(max_sms=max_sms)), expected, f"{max_sms=}")


@pytest.mark.gpu
@pytest.mark.parametrize("length", [128, 2880, 151936])
def test_beside_a_busy_stream_and_in_a_graph(length):
    x, noise = normal((40, length), "cuda", 0).to(BF16), normal((4096, 4096), "cuda", 1).to(BF16)

    def chain():
        return every_operator(sb.softmax(every_operator(x)[0]))

    expected, busy, graph, results = chain(), torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        captured = chain()
    for _ in range(10):
        with torch.cuda.stream(busy):
            torch.mm(noise, noise)
            torch.mm(noise, noise)
        results.append(chain())
    for result in results:
        assert_same_bits(result, expected, "beside a busy stream")
    x.copy_(x.flip(0))
    graph.replay()
    assert_same_bits(captured, tuple(part.flip(0) for part in expected), "replayed")


@pytest.mark.gpu
def test_rows_more_than_2_to_the_32_bytes_apart():
    x = normal((3, 2880), "cuda", 0).to(BF16)
    far = torch.empty(2**31 + 2880, dtype=BF16, device="cuda").as_strided(x.shape, (2**30, 1)).copy_(x)
    assert_same_bits(every_operator(far), every_operator(x))
    assert_same_bits(sb.softmax(x, out=far), sb.softmax(x))


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    row = normal((128,), "cuda", 0).to(BF16)
    many = row.expand(2**25 + 3, -1)
    for operator in sb.softmax, sb.rms_norm, lambda x: sb.activation(x, "silu"):
        assert_same_bits(operator(many)[-5:], operator(many[:5]))


@pytest.mark.gpu
def test_any_number_of_rows_needs_only_the_listed_kernels(tmp_path):
    script = """
import torch, samebits as sb
for length in 128, 4096, 32000:
    x = torch.zeros(500, length, device="cuda")
    for rows in 1, 7, 500:
        sb.rms_norm(x[:rows], x[0]), sb.top_k(x[:rows], 4)
    kernels = sb.runtime.row_kernels("rms_norm", length, "float32", weight_dtype="float32")
    for kernel in kernels + sb.runtime.row_kernels("top_k", length, "float32", k=4):
        assert sb.runtime.compile(kernel).cached, kernel
print(sb.runtime.compile_count())
"""
    assert int(run_python(script, SAMEBITS_CACHE_DIR=tmp_path)) <= 6


X = torch.zeros(3, 8)
WIDE = torch.zeros(3, 16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sb.softmax(X.int()), TypeError, "x has type i32; it must be bf16, f16 or f32"),
        (lambda: sb.softmax(X[0, 0]), ValueError, r"x has shape \[\]; it must have an axis"),
        (lambda: sb.softmax(X.T), ValueError, r"x has strides \[1, 8\]; its last axis must have stride 1"),
        (lambda: sb.softmax(torch.empty(2**20 + 1)), ValueError, "at most 1048576 elements"),
        (lambda: sb.top_k(X[0].expand(2**31, 8), 0), ValueError, r"fewer than 2\^31 rows"),
        (lambda: sb.softmax(torch.zeros(2, 2, 2, 2, 2).permute(3, 2, 1, 0, 4)), ValueError, "must merge into three"),
        (lambda: sb.softmax(X, temperature=-1), ValueError, "temperature is -1; it must be finite and not negative"),
        (lambda: sb.softmax(X, temperature=NAN), ValueError, "temperature is nan"),
        (lambda: sb.softmax(X, temperature=X[0]), ValueError, r"temperature has shape \[8\]; .* each row, \[3\]"),
        (lambda: sb.softmax(X, out_dtype="float8_e5m2"), TypeError, "out has type e5m2"),
        (lambda: sb.softmax(WIDE[:, :8], out=WIDE[:, 4:12]), ValueError, "out at .* overlaps x"),
        (lambda: sb.softmax(X, tuning=sb.Tuning(max_sms=-1)), ValueError, "max_sms is -1"),
        (lambda: sb.log_softmax(X, index=X[:, 0]), TypeError, "index has type f32; it must be i32 or i64"),
        (lambda: sb.log_softmax(X[:, :0], index=X[:, 0].int()), ValueError, "its rows must not be empty"),
        (lambda: sb.rms_norm(X, X), ValueError, r"weight has shape \[3, 8\]; it must be \[8\]"),
        (lambda: sb.rms_norm(X, gate=WIDE), ValueError, r"gate has shape \[3, 16\]; it must be \[3, 8\]"),
        (lambda: sb.rms_norm(X, eps=-1), ValueError, "eps is -1"),
        (lambda: sb.rms_norm(X, weight_offset=1), ValueError, "weight_offset is 1; .* 0 if there is no weight"),
        (lambda: sb.rms_norm(X, residual_out=X), ValueError, "residual_out is given; it needs a residual"),
        (lambda: sb.rms_norm(X, residual=X, residual_out=X.half()), TypeError, "residual_out has type f16"),
        (lambda: sb.rms_norm(X, residual=X, residual_out=X, out=X), ValueError, "residual_out at .* overlaps out"),
        (lambda: sb.rms_norm(X, X[1], out=X), ValueError, "out at .* overlaps weight"),
        (lambda: sb.activation(X[:, :7], "swiglu"), ValueError, "its last axis must be even"),
        (lambda: sb.activation(WIDE, "swiglu", out=WIDE[:, :8]), ValueError, "out at .* overlaps x"),
        (lambda: sb.activation(X, "tanh"), ValueError, "is 'tanh'; it must be 'relu' or"),
        (lambda: sb.activation(X, None), TypeError, "kind is of type NoneType"),
        (lambda: sb.top_k(X, 9), ValueError, r"k is 9; for x of shape \[3, 8\] it must be from 0 to 8"),
        (lambda: sb.top_k(torch.zeros(5000), 4097), ValueError, "k is 4097; .* from 0 to 4096"),
        (lambda: sb.top_k(X, 2, index_dtype=F32), TypeError, "indices has type f32"),
        (
            lambda: sb.runtime.row_kernels("sort", 8, "float32"),
            ValueError,
            "operator is 'sort'; it must be one of 'rms_norm'",
        ),
        (lambda: sb.sample(X[:, :0], 0, 0), ValueError, r"logits has shape \[3, 0\]; its rows must not be empty"),
        (lambda: sb.sample(X, 0.5, 0), TypeError, "seeds is of type float; it must be an integer"),
        (lambda: sb.sample(X, 0, X[0].int()), ValueError, r"positions has shape \[8\]"),
        (lambda: sb.sample(X, 0, 0, temperature=-0.5), ValueError, "temperature is -0.5"),
        (lambda: sb.sample(X, 2**64, 0), ValueError, "seeds is 18446744073709551616; it must fit 64 bits"),
        (lambda: sb.sample(X, 0, 0, top_p=1.5), ValueError, "top_p is 1.5; it must be from 0 to 1"),
        (lambda: sb.sample(X, 0, 0, min_p=NAN), ValueError, "min_p is nan; it must be from 0 to 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
