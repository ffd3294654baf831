"""attention's gradients: against FP64 and PyTorch, their promises, and what autograd does with them."""

import math

import pytest
import torch

import emulation
import samebits as sb
from attention_support import CAPPED, NARROW, PLAIN, Q_FORMS, WIDE, Batch, Kind, operands, scattered, take
from samebits import reference
from samebits.ops.registry import NoGradientError
from samebits.reference._attention import sequences
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    LAYOUTS,
    POISON,
    assert_same_bits,
    assert_within,
    hopper_only,
    indices,
    laid_out,
    name,
    normal,
    on_gpu,
    relative_error,
    run_python,
    seeds,
)

KINDS = [
    PLAIN,
    NARROW,
    WIDE,
    CAPPED,
    Kind((F16,) * 3, 80, 72, F16),
    Kind((BF16,) * 3, 192, 128),
    Kind((BF16,) * 3, 33, 127),
    LOPSIDED := Kind((F16,) * 3, 1, 249, F16, capped=True),
    Kind((BF16,) * 3, 160, 20),
]
NAMES = "grad_q", "grad_k", "grad_v", "grad_sinks"


def example_calls(new, rows):
    call = {"grad": new(2, rows, 2, 64), "q": new(2, rows, 2, 64), "k": new(2, 9, 1, 64), "v": new(2, 9, 1, 64)}
    call |= {"result": new(2, rows, 2, 64), "lse": new(2, rows, 2, dtype=F32) + 4}
    extras = {"sinks": new(2), "grad_lse": new(2, rows, 2, dtype=F32), "window": (2, None)}
    return {"attention_backward": call | {"causal": True}, "attention_backward sinks": call | extras}


@pytest.fixture(autouse=True)
def _gradients_have_other_bits_than_the_cpus():
    with emulation.uncompared():
        yield


def forward(*arguments, **options):
    """The emulated GPU would only take longer to give the same bits."""
    with emulation.real_cpu():
        return sb.attention(*arguments, **options)


def gradients(grad, q, k, v, *, tuning=None, **options):
    out, lse = forward(q, k, v, return_lse=True, **options)
    return sb.attention_backward(grad, q, k, v, out, lse, tuning=tuning, **options)


def grad_for(q, v, seed=9):
    return normal((*q.shape[:-1], v.shape[-1]), q.device, seed).to(q.dtype)


def assert_right(actual, grad, q, k, v, **options):
    """Terms of size 1 may cancel, and leave the error of the rounded output behind."""
    expected = reference.attention_backward(grad, q, k, v, **options)
    limit = 2**-6 if q.dtype == BF16 else 2**-8
    for what, ours, exact in zip(NAMES, actual, expected, strict=True):
        if exact is not None and exact.numel():
            assert_within(
                ours, exact, 2 * limit * (exact.abs().amax(-1, keepdim=True) + exact.std(correction=0) + 0.5), what
            )
            assert (ours - exact).norm() <= limit * (exact.norm() + 1), what


def run(batch, grad, q_form="packed", kv_form="packed", *, strided=False, **changes):
    """The gradients of the real rows, in a layout whose other rows hold NaN and must get zeros."""
    call = batch.call(q_form, kv_form, strided=strided)
    arguments = {key: x for key, x in call.arguments.items() if key not in ("out_dtype", "return_lse", "kv_positions")}
    out, lse = forward(**call.arguments)
    given = [scattered(grad, call.queries.shape, call.queries.slots, POISON), out, lse]
    if strided:
        given = [laid_out(x, batch.rng.choice(LAYOUTS)) for x in given]
    found = sb.attention_backward(grad=given[0], result=given[1], lse=given[2], **arguments | changes)

    real = []
    for x, side in zip(found, ("q", "kv", "kv"), strict=False):
        place = [arguments.get(f"{side}_{part}") for part in ("offsets", "starts", "lens")]
        rows = list(sequences(x.shape[:-2], *place))
        real.append(torch.cat([x[each] for each in rows]))
        for each in rows:
            x[each] = 0
        assert_same_bits(x, torch.zeros_like(x), f"padding of {side}")
    return *real, found[3]


# Results


@seeds(cpu=len(KINDS), gpu=5 * len(KINDS), sanitize=4)
def test_random_features(device, seed):
    batch = Batch.random(device, seed + 8100, KINDS)
    grad = grad_for(batch.q, batch.v)
    found = run(batch, grad, batch.rng.choice(Q_FORMS), batch.rng.choice(Q_FORMS), strided=True)
    assert_right(found, grad, **batch.as_packed())


@pytest.mark.emulate
@pytest.mark.parametrize("kind", [PLAIN, NARROW, LOPSIDED], ids=str)
def test_a_ragged_batch_under_a_window(device, kind):
    """It has whole and partial tiles, with and without a mask, and items that meet nothing."""
    options = {"causal": True, "window": (130, None), "sinks": normal((2,), device, 4)}
    batch = Batch.of(kind, device, [200, 0, 3], [210, 5, 140], heads=(2, 1), **options)
    grad = grad_for(batch.q, batch.v)
    found = run(batch, grad, strided=True)
    assert_right(found, grad, **batch.as_packed())
    assert_same_bits(run(batch, grad, "dense", "dense", tuning=sb.Tuning(max_sms=1))[:3], found[:3])


def pytorchs_gradients(grad, q, k, v, sinks=None, softcap=None):
    """Of causal attention in the operands' type: by the fused kernel, or as transformers writes what that lacks."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v, sinks) if x is not None]
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    if sinks is None and softcap is None:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    else:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        logits = q @ k.mT * q.shape[-1] ** -0.5
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        logits = logits + torch.full_like(logits, -math.inf).triu(1)
        if sinks is not None:
            logits = torch.cat([logits, inputs[3][:, None, None].expand(*logits.shape[:-1], 1)], -1)
        out = logits.softmax(-1, dtype=F32)[..., : k.shape[2]].to(v.dtype) @ v
    return torch.autograd.grad(out.transpose(1, 2), inputs, grad)


@pytest.mark.parametrize(
    ("dtype", "dim", "mean", "feature"),
    [(BF16, 128, 0, None), (BF16, 64, 1, None), (F16, 256, 0, None), (BF16, 64, 0, "sinks"), (BF16, 128, 0, "softcap")],
    ids=name,
)
def test_the_error_is_within_a_quarter_of_pytorchs(device, dtype, dim, mean, feature):
    rows, heads = (96, 16) if device == "cpu" else (1500, 32)
    q, k, v = (x + mean for x in operands(dtype, device, rows=rows, keys=rows, heads=(heads, heads // 4), dim=dim))
    options = {None: {}, "sinks": {"sinks": normal((heads,), device, 4).to(dtype)}, "softcap": {"softcap": 5.0}}[
        feature
    ]
    grad = grad_for(q, v)
    ours, theirs = gradients(grad, q, k, v, causal=True, **options), pytorchs_gradients(grad, q, k, v, **options)
    exact = reference.attention_backward(grad, q, k, v, causal=True, **options)
    for what, *found, expected in zip(NAMES, ours, theirs, exact, strict=False):
        errors = [relative_error(x, expected) for x in found]
        print(what, errors)
        assert errors[0] <= 1.25 * errors[1], what


def test_the_reference_is_the_derivative_of_the_forward_one():
    inputs = [x.double().requires_grad_() for x in (*operands(F32, "cpu", rows=7, keys=5, dim=3), torch.randn(4))]
    options = {"sinks": inputs[3], "causal": True, "softcap": 2.0, "window": (2, None), "q_starts": [1]}
    results = reference.attention(*inputs[:3], return_lse=True, **options)
    grad, grad_lse = map(torch.randn_like, results)
    expected = torch.autograd.grad(results, inputs, (grad, grad_lse))
    torch.testing.assert_close(reference.attention_backward(grad, *inputs[:3], grad_lse=grad_lse, **options), expected)


# Hard cases


def test_rows_that_see_no_key_get_zeros(device):
    q, k, v = (x[0] for x in operands(BF16, device, rows=250, keys=3))
    options = {"q_offsets": indices([0, 70, 100, 250], device), "kv_offsets": indices([0, 1, 2, 3], device)}
    grad = grad_for(q, v)
    found = gradients(grad, q, k, v, causal=True, **options)
    assert_right(found, grad, q, k, v, causal=True, **options)
    assert not take(found[0], torch.tensor([row for row in range(250) if row not in (69, 99, 249)])).any()


@pytest.mark.parametrize("keys", [64, 192])
def test_logits_near_minus_100(device, keys):
    """A key that is not there has a logit of 0, whose weight would overflow."""
    q, k, v = operands(BF16, device, rows=keys, keys=keys)
    q[..., 0], k[..., 0] = 32, -35
    grad = grad_for(q, v)
    found = gradients(grad, q, k, v)
    expected = reference.attention_backward(grad, q, k, v)
    # dS sums to 0 along a row, but only up to its rounding, and this axis of K magnifies what is left.
    assert found[0].isfinite().all()
    assert relative_error(found[0][..., 1:], expected[0][..., 1:]) < 6e-3
    assert max(relative_error(found[i], expected[i]) for i in (1, 2)) < 6e-3


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)], ids=str)
def test_empty_calls(device, shape):
    q, k, v = operands(BF16, device, batch=shape[0], rows=shape[1], keys=shape[2])
    inputs = q, k, v, normal((4,), device, 4)
    assert_same_bits(gradients(grad_for(q, v), q, k, v, sinks=inputs[3]), tuple(map(torch.zeros_like, inputs)))


# Promises


@seeds(cpu=3, gpu=len(KINDS), sanitize=1)
def test_a_sequence_has_its_bits_in_any_batch_and_layout_on_any_sms(device, seed):
    lengths = ([150, 1, 70], [150, 40, 200]) if device == "cpu" else ([700, 1, 333], [700, 40, 1200])
    mask = {"causal": seed % 3 != 1, "window": (100, 30) if seed % 3 else None}
    batch = Batch.of(KINDS[seed], device, *lengths, heads=(6, 2), seed=seed, **mask)
    grad = grad_for(batch.q, batch.v)
    alone = [run(batch.select([piece]), take(grad, batch.rows_of([piece]))) for piece in map(batch.whole, range(3))]
    expected = tuple(torch.cat([each[i] for each in alone]) for i in range(3))
    for forms, sms in (("packed", "packed"), 0), (("dense", "dense"), 1), (("packed", "dense"), 7):
        assert_same_bits(run(batch, grad, *forms, strided=True, tuning=sb.Tuning(max_sms=sms))[:3], expected, forms)


def sum_in_spans(x, span):
    """The tensor core's sum of `x [S, H, D]`: spans of rows last to first, each for every head in turn."""
    spans = torch.nn.functional.pad(x.cpu(), (0, 0, 0, 0, 0, -len(x) % span)).unflatten(0, (-1, span))
    terms = spans.flip(0).transpose(1, 2).flatten(0, 2)
    with emulation.real_cpu():
        return sb.gemm(terms.new_ones(1, len(terms)), terms.T)


@pytest.mark.emulate
@pytest.mark.parametrize(("dim", "query_span", "key_span"), [(64, 96, 128), (128, 64, 128), (256, 64, 64)])
def test_every_gpu_sums_in_one_order(device, dim, query_span, key_span):
    """P and dS are all 1 here, and the terms cancel. What is left of a sum is its rounding, which shows the order."""
    if not on_gpu(device):
        pytest.skip("the CPU has an order of its own")
    half = normal((140, 2, dim), "cpu", 1) * 64 ** normal((140, 2, dim), "cpu", 2)
    x = torch.cat([half, -half])[normal((280,), "cpu", 3).argsort()].to(device, BF16)[None]
    zeros = x.new_zeros(1, 1, 2, dim)

    def backward(grad, q, k):
        lse = q.new_zeros(q.shape[:-1], dtype=F32)
        return sb.attention_backward(grad, q, k, 0 * k, 0 * q, lse, grad_lse=lse + 1, scale=1.0)

    _, grad_k, grad_v, _ = backward(x, x, zeros[:, :, :1])
    expected = sum_in_spans(x[0], query_span)
    assert expected.count_nonzero() > dim / 2
    assert_same_bits((grad_k[0, 0], grad_v[0, 0]), (expected, expected))
    grad_q = backward(zeros, zeros, x[:, :, :1])[0]
    assert_same_bits(grad_q[0, 0, :1], sum_in_spans(x[0, :, :1], key_span))


def gradients_of_every_kind():
    batches = [Batch.random("cuda", seed + 8100, KINDS) for seed in range(len(KINDS))]
    found = (run(batch, grad_for(batch.q, batch.v)) for batch in batches)
    return tuple(x.cpu() for each in found for x in each if x is not None)


@pytest.mark.gpu
@hopper_only
def test_the_portable_kernels_give_hoppers_bits(tmp_path):
    path = tmp_path / "gradients.pt"
    script = f"import torch, test_attention_backward as t; torch.save(t.gradients_of_every_kind(), {str(path)!r})"
    run_python(script, SAMEBITS_ARCH="sm_89")
    assert_same_bits(torch.load(path), gradients_of_every_kind())


@pytest.mark.parametrize("arch", [row.name for row in sb.runtime.architectures()])
def test_every_architecture_has_kernels(arch):
    call = example_calls(lambda *shape, dtype=BF16: torch.zeros(shape, dtype=dtype), 3)["attention_backward sinks"]
    assert sb.supports(sb.attention_backward, arch=arch, **call)


def test_over_a_thousand_packed_sequences(device):
    """The GPU's search for a block's sequence takes three steps."""
    q, k, v = operands(BF16, device, batch=1100, rows=3, keys=3, heads=(2, 1), dim=64)
    dense, offsets = (grad_for(q, v), q, k, v), 3 * torch.arange(1101, device=device)
    packed = gradients(*(x.flatten(0, 1) for x in dense), causal=True, q_offsets=offsets, kv_offsets=offsets)
    assert_same_bits(packed[:3], tuple(x.flatten(0, 1) for x in gradients(*dense, causal=True)[:3]))


@pytest.mark.gpu
def test_a_graph_follows_its_offsets_and_survives_wild_ones():
    q, k, v = (x[0] for x in operands(BF16, "cuda", rows=700, keys=700))
    offsets = indices([0, 300, 301, 700], "cuda")
    options = {"causal": True, "q_offsets": offsets, "kv_offsets": offsets}
    call = grad_for(q, v), q, k, v, *sb.attention(q, k, v, return_lse=True, **options)
    expected = sb.attention_backward(*call, **options)[:3]
    graph, right = torch.cuda.CUDAGraph(), offsets.clone()
    offsets.copy_(indices([2**31 - 1, 650, -5, 400], "cuda"))
    sb.attention_backward(*call, **options)
    with torch.cuda.graph(graph):
        found = sb.attention_backward(*call, **options)[:3]
    graph.replay()
    offsets.copy_(right)
    graph.replay()
    assert_same_bits(found, expected)


@pytest.mark.gpu
def test_repeats_beside_a_busy_stream():
    q, k, v = operands(BF16, "cuda", rows=2048, keys=2048, heads=(16, 2))
    options = {"causal": True, "sinks": normal((16,), "cuda", 4)}
    call = grad_for(q, v), q, k, v, *sb.attention(q, k, v, return_lse=True, **options)
    expected = sb.attention_backward(*call, **options)
    busy, noise = torch.cuda.Stream(), torch.ones(2048, 2048, device="cuda", dtype=BF16)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for repeat in range(200):
        with torch.cuda.stream(busy):
            for _ in range(repeat % 4):
                noise @ noise
        for found, first in zip(sb.attention_backward(*call, **options), expected, strict=True):
            differences += (found != first).sum()
    assert differences == 0


# Autograd


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autograd_through_views_of_one_projection(device, compiled):
    merged = normal((2, 40, 8, 64), device, 1).to(BF16).requires_grad_()
    sinks = normal((4,), device, 4).requires_grad_()
    options = {"causal": True, "window": (20, None), "kv_lens": indices([40, 33], device)}

    def attend(merged, sinks):
        return sb.attention(*merged.split([4, 2, 2], 2), sinks=sinks, **options)

    out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend)(merged, sinks)
    grad = grad_for(out, out)
    found = torch.autograd.grad(out, (merged, sinks), grad)
    with torch.no_grad():
        assert_same_bits(out.detach(), attend(merged, sinks))
        *parts, grad_sinks = gradients(grad, *merged.split([4, 2, 2], 2), sinks=sinks, **options)
    assert_same_bits(found, (torch.cat(parts, 2), grad_sinks))


@pytest.mark.parametrize("weight", [0, 1], ids=["lse alone", "both"])
def test_autograd_through_the_lse_and_an_fp32_output(device, weight):
    """The gradient of a sum is one number, broadcast."""
    inputs = [x.requires_grad_() for x in operands(BF16, device, rows=30, keys=50)]
    out, lse = sb.attention(*inputs, return_lse=True, out_dtype=F32)
    found = torch.autograd.grad(lse.sum() + out.sum() if weight else lse.sum(), inputs)
    with torch.no_grad():
        assert_right((*found, None), torch.full_like(out, weight), *inputs, grad_lse=torch.ones_like(lse))


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("an FP8 k", dict(zip("kv", operands(E4M3, "cpu", rows=1, keys=8)[1:], strict=True))),
        ("a paged cache", {"page_table": indices([[0]], "cpu"), "kv_lens": indices([8], "cpu")}),
        ("an FP8 out_dtype", {"out_dtype": E4M3}),
        ("an out_scale", {"out_scale": 2.0}),
        ("return_amax", {"return_amax": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_gradient_is_refused_by_name(reason, change):
    q, k, v = operands(BF16, "cpu", rows=3, keys=8)
    with pytest.raises(NoGradientError, match=f"q requires grad, and attention has no gradient with {reason}"):
        sb.attention(**{"q": q.requires_grad_(), "k": k, "v": v} | change)


@pytest.mark.parametrize(
    ("argument", "change", "error", "message"),
    [
        ("grad", torch.Tensor.float, TypeError, "grad .*f32"),
        ("grad", lambda x: x[:1], ValueError, "grad has shape"),
        ("result", lambda x: x[..., :8], ValueError, "result has shape"),
        ("lse", torch.Tensor.half, TypeError, "lse .*f16"),
        ("grad_lse", lambda x: x[0], ValueError, "grad_lse has shape"),
        ("k", lambda x: x.to(E4M3), sb.UnsupportedError, "no gradient for FP8 operands"),
        ("v", lambda x: x[:, :4], ValueError, "v has shape"),
    ],
)
def test_bad_input_is_refused(argument, change, error, message):
    call = example_calls(lambda *shape, dtype=BF16: torch.zeros(shape, dtype=dtype), 3)["attention_backward sinks"]
    with pytest.raises(error, match=message):
        sb.attention_backward(**call | {argument: change(call[argument])})
