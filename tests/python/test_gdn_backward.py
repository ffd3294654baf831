"""`gdn_backward`, and the derivatives of `gdn_decode` and `gdn_prefill`."""

import inspect
import math
from random import Random

import pytest
import torch

import emulation
import samebits as sb
from gdn_support import (
    assert_accurate,
    assert_reference_is_autograds,
    cut,
    exact_gradients,
    gdn_inputs,
    gradients,
    mixed_spans,
    offsets_of,
    random_sequences,
    wild_offsets,
)
from samebits.ops.registry import NoGradientError
from support import (
    BF16,
    DENSE_ROW_LAYOUTS,
    F16,
    F32,
    assert_same_bits,
    indices,
    laid_out,
    normal,
    relative_error,
    seeds,
)

LIMIT = 6e-3
NARROW = 64, 64
SANITIZED = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)


def example_calls(new, rows):
    call = {"grad": new(2, rows, 2, 64), "q": new(2, rows, 1, 64), "k": new(2, rows, 1, 64), "v": new(2, rows, 2, 64)}
    call |= {"g": -new(2, rows, 2).abs(), "beta": new(2, rows, 2).sigmoid(), "state": new(2, 2, 64, 64, dtype=F32)}
    return {"gdn_backward": call | {"a_log": new(2, dtype=F32), "dt_bias": new(2)}}


def grad_for(arguments):
    v = arguments["v"]
    return normal(v.shape, v.device, 99).to(v.dtype)


def with_raw_gates(arguments, dtype=F32):
    """The heads' decays run from about 0.99 to e^-20, as in a new model."""
    shape, device = arguments["g"].shape, arguments["g"].device
    g, beta = normal((2, *shape), device, 7).to(dtype)
    a_log = torch.linspace(-5, 2.7, shape[-1], device=device)
    return arguments | {"g": g, "beta": beta, "a_log": a_log, "dt_bias": torch.ones_like(a_log, dtype=dtype)}


def check(arguments, limit=LIMIT):
    grad = grad_for(arguments)
    found = gradients(sb.gdn_decode, grad, arguments)
    assert_accurate(found, exact_gradients(sb.gdn_backward, grad, arguments), limit)
    return found


@pytest.mark.parametrize("l2norm", [False, True])
def test_the_reference_is_the_recurrences_derivative(l2norm):
    arguments = gdn_inputs((145,), "cpu", slots=3, heads=(2, 4), dims=(3, 2)) | {"l2norm": l2norm}
    arguments = with_raw_gates(arguments) if l2norm else arguments | {"k": arguments["k"] / 4}
    arguments["offsets"] = offsets_of([135, 2, 5], "cpu", 1)
    assert_reference_is_autograds(sb.gdn_decode, sb.gdn_backward, grad_for(arguments), arguments)


@seeds(cpu=8, gpu=32, sanitize=6)
def test_random_calls(device, seed):
    random = Random(seed)
    tokens, count, options = random_sequences(random, device, 20 if device == "cpu" else random.choice([64, 200, 330]))
    shape = {"heads": random.choice([(1, 1), (1, 3), (2, 4), (1, 5)]), "dtype": random.choice([BF16, F16])}
    shape["dims"] = [(128, 128), (64, 64), (256, 64), (64, 256)][seed % 4]
    arguments = gdn_inputs(tokens, device, slots=count + 1, state=random.choice([BF16, F32]), seed=seed, **shape)
    arguments |= options | {"l2norm": random.random() < 0.7, "scale": random.choice([None, 0.3])}
    if not arguments["l2norm"]:
        arguments["k"] = arguments["k"] / 16
    if random.random() < 0.5:
        arguments = with_raw_gates(arguments, random.choice([BF16, F16, F32]))
    arguments |= {name: laid_out(arguments[name], random.choice(DENSE_ROW_LAYOUTS)) for name in "qkv"}

    found = check(arguments, 2 * LIMIT)  # some gradients have only a few elements
    del arguments["update_state"]
    grad = laid_out(grad_for(arguments), random.choice(DENSE_ROW_LAYOUTS))
    assert_same_bits(sb.gdn_backward(grad, **arguments, tuning=sb.Tuning(max_sms=2)), tuple(found.values()))


@pytest.mark.emulate
def test_every_kind_of_span_has_its_gradients_on_any_number_of_sms(device):
    """The long sequence has three chunks, and a key head has two value heads of two slices each."""
    tokens, spans = mixed_spans(device, 131)
    arguments = with_raw_gates(gdn_inputs(tokens, device, slots=4)) | spans
    found = check(arguments)
    again = sb.gdn_backward(grad_for(arguments), **arguments, tuning=sb.Tuning(max_sms=2))
    assert_same_bits(again, tuple(found.values()))


@pytest.mark.parametrize("raw", [False, True])
def test_gates_at_their_limits_have_the_recurrences_gradients(device, raw):
    """No decay and no step; all decay and a whole step."""
    arguments = gdn_inputs((1, 1024 if device == "cuda" else 130), device, dims=NARROW)
    arguments = with_raw_gates(arguments) if raw else arguments
    g, beta = arguments["g"], arguments["beta"]
    g[:, ::3] = g[:, 64:128] = -200 if raw else 0
    beta[:, ::5] = beta[:, 100:170] = -200 if raw else 0
    beta[:, 1::5] = 200 if raw else 1
    g[:, 7::60] = 1e30 if raw else -math.inf
    assert not check(arguments)["g"][:, 7::60].any()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_zero_vector_has_a_gradient(device, dtype):
    arguments = gdn_inputs((1, 70), device, dims=NARROW, dtype=dtype)
    arguments["q"][:, 3] = arguments["k"][:, 40] = 0
    check(arguments)


@pytest.mark.parametrize("mean", [0, 1])
def test_is_as_accurate_as_transformers(device, mean):
    """Its products have 16 bits under autocast. With a mean, the keys are correlated, as they are after SiLU."""
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")

    def stock(q, k, v, g, beta, state, a_log, dt_bias, **_):
        q, k = (x.repeat_interleave(2, 2) for x in (q, k))
        g = -a_log.float().exp() * torch.nn.functional.softplus(g.float() + dt_bias)
        rule = inspect.unwrap(model.torch_chunk_gated_delta_rule)
        with torch.autocast(device, BF16):
            return rule(q, k, v, g, beta.sigmoid(), initial_state=state.mT, use_qk_l2norm_in_kernel=True)

    size = (
        {"tokens": (2, 512), "heads": (8, 16)}
        if device == "cuda" or emulation.active()
        else {"tokens": (1, 70), "heads": (2, 4), "dims": NARROW}
    )
    arguments = with_raw_gates(gdn_inputs(device=device, mean=mean, **size), BF16)
    arguments["state"].zero_()
    grad = grad_for(arguments)
    exact = exact_gradients(sb.gdn_backward, grad, arguments)
    ours, theirs = (gradients(function, grad, arguments) for function in (sb.gdn_prefill, stock))
    ratios = {
        name: relative_error(ours[name], exact[name]) / relative_error(theirs[name], exact[name]) for name in exact
    }
    assert max(ratios.values()) <= 1.25, ratios


@SANITIZED
def test_a_sequence_has_the_same_bits_alone_and_packed_among_nan(device):
    lengths = [1, 0, 2] * 12 + [67, 131, 5]
    place, offsets = 37, offsets_of(lengths, device)
    packed = with_raw_gates(gdn_inputs((sum(lengths),), device, slots=len(lengths), dims=NARROW))
    grad, own = grad_for(packed), slice(int(offsets[place]), int(offsets[place + 1]))
    alone = sb.gdn_backward(grad[None, own], **cut(packed, None, own) | {"state": packed["state"][place, None]})
    for tokens in grad, *(packed[name] for name in ("q", "k", "v", "g", "beta")):
        tokens[: own.start] = tokens[own.stop :] = math.nan
    among = sb.gdn_backward(grad, **packed, offsets=offsets)
    assert_same_bits(tuple(each[None, own] for each in among[:5]), alone[:5])

    slots = indices([place if i == place else -1 for i in range(len(lengths))], device)
    padded = sb.gdn_backward(grad, **packed, offsets=offsets, slots=slots)
    assert not any(each[: own.start].any() or each[own.stop :].any() for each in padded[:5])
    torch.testing.assert_close(padded[5:], alone[5:])


def test_dense_and_packed_calls_have_the_same_bits(device):
    dense = with_raw_gates(gdn_inputs((3, 70), device, dims=NARROW))
    packed = dense | {name: dense[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta")}
    expected = sb.gdn_backward(grad_for(dense), **dense)
    found = sb.gdn_backward(grad_for(packed), **packed, offsets=offsets_of([70] * 3, device))
    assert_same_bits(tuple(x.view(y.shape) for x, y in zip(found, expected, strict=True)), expected)


@pytest.mark.gpu
def test_repeats_beside_a_busy_stream():
    arguments = with_raw_gates(gdn_inputs((2, 2000), "cuda", heads=(16, 32)))
    grad, busy, load = grad_for(arguments), torch.cuda.Stream(), normal((2048, 2048), "cuda", 0)
    first = sb.gdn_backward(grad, **arguments)
    for sms in (0, 0, 0, 7, 100) * 6:
        with torch.cuda.stream(busy):
            load @ load
        assert_same_bits(sb.gdn_backward(grad, **arguments, tuning=sb.Tuning(max_sms=sms)), first)


@SANITIZED
def test_wild_indices_stay_inside_the_tensors(device):
    arguments = gdn_inputs((150,), device, slots=3, dims=NARROW)
    grad, slots = grad_for(arguments), indices([0, 3, 1, 2**32, -(2**32) + 1], device, torch.int64)
    found = sb.gdn_backward(grad, **arguments, offsets=wild_offsets(device), slots=slots)
    assert_same_bits(
        tuple(x[None, :70] for x in found), sb.gdn_backward(grad[None, :70], **cut(arguments, None, slice(70)))
    )


@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens_give_the_weights_zeros(device, tokens):
    arguments = with_raw_gates(gdn_inputs(tokens, device, dims=NARROW))
    assert [each.tolist() for each in sb.gdn_backward(grad_for(arguments), **arguments)[5:]] == [[0, 0]] * 2


@pytest.mark.parametrize("operator", [sb.gdn_decode, sb.gdn_prefill])
def test_autograd_keeps_the_outputs_bits_and_compiles(device, operator):
    arguments = with_raw_gates(gdn_inputs((2, 5), device, dims=NARROW)) | {"update_state": False}
    out = operator(**arguments | {"v": arguments["v"].detach().requires_grad_()})
    assert_same_bits(out.detach(), operator(**arguments))
    grad = torch.ones((), dtype=BF16, device=device).expand(out.shape)
    compiled = torch.compile(operator, backend="aot_eager", fullgraph=True)
    found, expected = (tuple(gradients(each, grad, arguments).values()) for each in (compiled, operator))
    assert_same_bits(found, expected)


def test_what_has_no_gradient_is_refused_and_writes_nothing():
    arguments = gdn_inputs((1, 2), "cpu", dims=NARROW)
    arguments["g"].requires_grad_()
    state = arguments["state"].clone()
    cases = {
        "g requires grad.* gdn_decode needs update_state=False": {"update_state": True},
        "takes no snapshots": {"snapshots": torch.zeros(1, 2, *state.shape[1:])},
        "takes no snapshot_slots": {"snapshot_slots": indices([[0, -1]], "cpu")},
        "state requires grad": {"state": state.clone().requires_grad_()},
    }
    for message, options in cases.items():
        with pytest.raises(NoGradientError, match=message):
            sb.gdn_decode(**arguments | {"update_state": False} | options)
    assert_same_bits(arguments["state"], state)


def test_bad_input_is_refused():
    arguments = gdn_inputs((1, 2), "cpu", dims=NARROW)
    grad = grad_for(arguments)
    with pytest.raises(ValueError, match="grad has shape"):
        sb.gdn_backward(grad[:, :1], **arguments)
    with pytest.raises(TypeError, match="grad has type f32"):
        sb.gdn_backward(grad.float(), **arguments)
    with pytest.raises(ValueError, match="a_log is given alone"):
        sb.gdn_backward(grad, **arguments, a_log=torch.zeros(2))
