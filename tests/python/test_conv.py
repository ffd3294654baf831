"""`causal_conv1d`: its results and its promises."""

import inspect
import math
from random import Random

import pytest
import torch

import samebits as sb
from gdn_support import (
    add_random_snapshots,
    assert_replayable,
    conv_inputs,
    cut,
    exact,
    offsets_of,
    random_sequences,
    run,
    wild_offsets,
)
from support import BF16, F16, F32, LAYOUTS, assert_same_bits, assert_within, indices, laid_out, normal, seeds


@seeds(cpu=40, gpu=40, sanitize=12)
def test_random_calls(device, seed):
    random = Random(seed)
    tokens, count, options = random_sequences(random, device, random.choice([4, 18, 100]))
    width = random.choice([2, 3, 4, 4])
    dtype, weight, bias = (random.choice([BF16, F16, F32]) for _ in range(3))
    shape = {"width": width, "history": width - random.randint(0, 1), "channels": random.choice([8, 520, 1024])}
    layouts = {"state": random.choice(["dense", "transposed"])}
    if seed % 3 == 2:
        shape["channels"] = random.choice([1, 131, 256])
        layouts = {"state": random.choice(LAYOUTS), "out": random.choice(LAYOUTS)}
    arguments = conv_inputs(tokens, device, slots=count + 1, dtype=dtype, weight=weight, seed=seed, **shape) | options
    arguments["x"] = laid_out(arguments["x"], random.choice(LAYOUTS if "out" in layouts else ["dense", "padded"]))
    arguments["weight"] = laid_out(arguments["weight"], random.choice(LAYOUTS) if "out" in layouts else "dense")
    arguments["bias"] = random.choice([None, normal((shape["channels"], 2), device, 5).to(bias)[:, 0]])
    arguments |= {"activation": random.choice([None, "silu"]), "layouts": layouts}
    add_random_snapshots(random, arguments, tokens, count)

    results, expected = run(sb.causal_conv1d, arguments), exact(sb.causal_conv1d, arguments)
    assert_within(results[0], expected[0], 5e-6)
    assert_same_bits(results[1:], tuple(each.to(dtype) for each in expected[1:]), "the state")
    assert_replayable(sb.causal_conv1d, arguments, results)
    assert_same_bits(run(sb.causal_conv1d, arguments, tuning=sb.Tuning(max_sms=2)), results)


@pytest.mark.emulate
def test_a_sequence_has_the_same_bits_alone_and_packed_among_nan(device):
    """There are enough neighbours for three rounds of the search."""
    lengths = [1, 0, 2] * 350 + [67, 131, 5]
    place, offsets = 1051, offsets_of(lengths, device)
    packed = conv_inputs((sum(lengths),), device, slots=len(lengths), channels=8)
    own = slice(int(offsets[place]), int(offsets[place + 1]))
    alone = run(sb.causal_conv1d, cut(packed, None, own), state=packed["state"][place, None])
    packed["x"][: own.start] = packed["x"][own.stop :] = math.nan
    out, state = results = run(sb.causal_conv1d, packed, offsets=offsets)
    assert_same_bits((out[None, own], state[place, None]), alone)
    assert_replayable(sb.causal_conv1d, packed | {"offsets": offsets}, results)


def test_rolling_back_to_a_snapshot_equals_never_having_gone_on(device):
    arguments = conv_inputs((2, 4), device, slots=10)
    plain = run(sb.causal_conv1d, cut(arguments, slice(None), indices([0, 1, 3], device)))
    steps = indices([[0, 2, 3, 4], [5, 6, 1, 7]], device)
    sb.causal_conv1d(**arguments, snapshot_slots=steps, update_state=False)
    out, pool = run(sb.causal_conv1d, cut(arguments, slice(None), slice(3, 4)), slots=steps[:, 1])
    assert_same_bits((out, pool[steps[:, 1]]), (plain[0][:, 2:], plain[1][:2]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])])
def test_wild_indices_stay_inside_the_tensors(device):
    arguments = conv_inputs((150,), device, slots=3)
    offsets = wild_offsets(device)
    slots = indices([0, 3, 1, 2**32, -(2**32) + 1], device, torch.int64)
    out, state = run(sb.causal_conv1d, arguments, offsets=offsets, slots=slots, snapshot_slots=slots[:, None] + 3)
    assert_same_bits((out[None, :70], state), run(sb.causal_conv1d, cut(arguments, None, slice(70))))


def test_agrees_with_transformers(device):
    """Its state has a column for each weight."""
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    arguments = conv_inputs((2, 9), device, history=4)
    x, weight, state = (arguments[each].double() for each in ("x", "weight", "state"))
    expected = inspect.unwrap(model.causal_conv1d_update)(x.mT, state, weight, activation="silu")
    assert_within(sb.causal_conv1d(**arguments), expected.mT, 5e-6)
    assert_same_bits(arguments["state"], state.to(BF16))
