"""`gdn_decode` and `gdn_prefill`: their results, their promises, and inputs that have broken other libraries."""

import inspect
import math
from random import Random

import pytest
import torch

import samebits as sb
from gdn_support import (
    SPLITS,
    TOKENS,
    add_random_snapshots,
    assert_replayable,
    cut,
    exact,
    gdn_inputs,
    mixed_spans,
    offsets_of,
    on_a_gpu,
    random_sequences,
    run,
    wild_offsets,
)
from machine_code import disassemble
from support import (
    BF16,
    DENSE_ROW_LAYOUTS,
    F16,
    F32,
    LAYOUTS,
    assert_same_bits,
    assert_within,
    indices,
    laid_out,
    name,
    normal,
    relative_error,
    seeds,
)

LIMITS = {sb.gdn_decode: 4e-3, sb.gdn_prefill: 1e-2}
both = pytest.mark.parametrize("operator", LIMITS, ids=["decode", "prefill"])


def assert_close(results, expected, limit):
    """Each element is within 8 times the limit, of its row's typical size. A row that should be 0 is exactly that."""
    for result, reference, what in zip(results, expected, ("out", "state", "snapshots"), strict=False):
        typical = reference.square().mean(-1, keepdim=True).sqrt()
        typical = typical.maximum(reference.square().mean().sqrt() * (typical > 0))
        assert_within(result, reference, 8 * limit * typical, what)


def random_case(seed, device, longest, snapshots):
    random = Random(seed)
    tokens, count, options = random_sequences(random, device, longest)
    key_heads = random.randint(1, 2)
    heads = key_heads, key_heads * random.choice([1, 2, 3, 5 - key_heads, 7 - 2 * key_heads])
    dims = (128, 64, 256)[seed % 3], random.choice([64, 128, 256 if key_heads == 1 else 128])
    types = {"dtype": (BF16, F16)[seed // 6 % 2], "state": (F32, BF16)[seed // 3 % 2]}
    arguments = gdn_inputs(tokens, device, slots=count + 1, heads=heads, dims=dims, seed=seed, **types) | options
    if random.random() < 0.5:
        arguments["a_log"] = (normal(heads[1:], device, 1) - 3).to(random.choice([BF16, F16, F32]))
        arguments["dt_bias"] = normal(heads[1:], device, 2).to(random.choice([BF16, F16, F32]))
        arguments["g"], arguments["beta"] = normal((2, *tokens, heads[1]), device, 3)
    if random.random() < 0.25:
        arguments |= {"l2norm": False, "scale": 0.3, "k": arguments["k"] / 16}
    for gate in "g", "beta":
        arguments[gate] = laid_out(arguments[gate].to(random.choice([BF16, F16, F32])), random.choice(LAYOUTS))
    for vector in random.sample("qkv", random.randint(0, 3)):
        arguments[vector] = laid_out(arguments[vector], random.choice(DENSE_ROW_LAYOUTS))
    if snapshots:
        add_random_snapshots(random, arguments, tokens, count)
    layouts = {"out": random.choice(DENSE_ROW_LAYOUTS), "state": random.choice(["dense", "padded", "outer_swapped"])}
    return arguments | {"layouts": layouts}


def assert_plans_agree(operator, arguments, results):
    if on_a_gpu(results):
        for tuning in (*SPLITS, sb.Tuning(max_sms=3)):
            assert_same_bits(run(operator, arguments, tuning=tuning), results, str(tuning))


@seeds(cpu=24, gpu=24, sanitize=12)
def test_random_decodes(device, seed):
    arguments = random_case(seed, device, (4, 19, 90, 7)[seed % 4], snapshots=True)
    results = run(sb.gdn_decode, arguments)
    assert_close(results, exact(sb.gdn_decode, arguments), 1e-5 if arguments["state"].dtype == F32 else 1e-2)
    assert_replayable(sb.gdn_decode, arguments, results)
    assert_plans_agree(sb.gdn_decode, arguments, results)


@seeds(cpu=6, gpu=24, sanitize=6)
def test_random_prefills(device, seed):
    arguments = random_case(seed, device, (64, 130, 40, 330)[seed % 4], snapshots=False)
    results = run(sb.gdn_prefill, arguments)
    assert_close(results, exact(sb.gdn_prefill, arguments), 1e-2)
    assert_replayable(sb.gdn_prefill, arguments, results)
    assert_plans_agree(sb.gdn_prefill, arguments, results)


@pytest.mark.emulate
@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "state", "out"),
    [((1, 5), (128, 64), BF16, F32, "dense"), ((2, 2), (256, 128), F16, BF16, "misaligned")],
    ids=name,
)
def test_a_prefill_of_every_kind_of_span(device, heads, dims, dtype, state, out):
    """Five value heads take two teams of the solver. On two SMs a block takes many items. A NaN in a value spreads to
    the earlier tokens of its chunk, alike everywhere."""
    tokens, spans = mixed_spans(device, 131)
    arguments = gdn_inputs(tokens, device, slots=4, heads=heads, dims=dims, dtype=dtype, state=state) | spans
    arguments["layouts"] = {"out": out}
    assert_close(run(sb.gdn_prefill, arguments), exact(sb.gdn_prefill, arguments), 1e-2)
    arguments["v"][120, 0, 9] = math.nan
    assert_replayable(sb.gdn_prefill, arguments, run(sb.gdn_prefill, arguments, tuning=sb.Tuning(max_sms=2)))


@pytest.mark.emulate
def test_each_split_decodes_every_kind_of_span(device):
    tokens, spans = mixed_spans(device, 50)
    arguments = gdn_inputs(tokens, device, slots=4, heads=(1, 1)) | spans
    results = run(sb.gdn_decode, arguments)
    assert_close(results, exact(sb.gdn_decode, arguments), 1e-5)
    assert_replayable(sb.gdn_decode, arguments, results)
    assert_plans_agree(sb.gdn_decode, arguments, results)


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_accuracy(device, decay, mean):
    arguments = gdn_inputs((1, 4096 if device == "cuda" else 1024), device, heads=(1, 1), mean=mean)
    arguments["g"].fill_(math.log(decay))
    expected = exact(sb.gdn_decode, arguments)
    for operator, limit in LIMITS.items():
        for result, reference in zip(run(operator, arguments), expected, strict=True):
            assert relative_error(result, reference) <= limit, operator.__name__


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
@pytest.mark.parametrize("beta", [0.1, 1.0])
def test_nearly_equal_keys_do_not_upset_the_inverse(device, beta, dtype):
    """The powers of L then grow like binomial coefficients, while (I + L)⁻¹ stays small."""
    arguments = gdn_inputs((1, 256), device, dtype=dtype)
    arguments["k"] = arguments["k"] / 8 + arguments["k"][:, :1]
    arguments["g"].zero_()
    arguments["beta"].fill_(beta)
    assert relative_error(run(sb.gdn_prefill, arguments)[0], exact(sb.gdn_prefill, arguments)[0]) <= 1e-2


@both
def test_a_sequence_has_the_same_bits_alone_and_packed_among_nan(device, operator):
    """There are more neighbours than one round of the search covers, and enough to change the plan."""
    lengths = [1, 0, 2] * 12 + [67, 131, 5] + [3] * 30
    place, offsets = 37, offsets_of(lengths, device)
    packed = gdn_inputs((sum(lengths),), device, slots=len(lengths), dims=(128, 64))
    own = slice(int(offsets[place]), int(offsets[place + 1]))
    alone = run(operator, cut(packed, None, own), state=packed["state"][place, None])
    for tokens in filter(packed.__contains__, TOKENS):
        packed[tokens][: own.start] = packed[tokens][own.stop :] = math.nan
    out, state = run(operator, packed, offsets=offsets)
    assert_same_bits((out[None, own], state[place, None]), alone)


@pytest.mark.gpu
@both
def test_a_models_batch_has_the_bits_of_its_members(operator):
    arguments = gdn_inputs((9, 4 if operator is sb.gdn_decode else 700), "cuda", heads=(16, 32))
    out, state = run(operator, arguments)
    for b in 0, 8:
        alone = run(operator, cut(arguments, slice(b, b + 1)), state=arguments["state"][b, None])
        assert_same_bits(alone, (out[b, None], state[b, None]))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[40] * 8, [33, 300, 1, 64, 0, 50, 47, 90]], ids=["dense", "packed"])
def test_many_prompts_decode_to_the_bits_of_the_plainest_split(lengths):
    """On an H100 these take the wide split, and the long packed one takes the narrow split."""
    if len(set(lengths)) == 1:
        arguments = gdn_inputs((len(lengths), lengths[0]), "cuda", heads=(16, 32))
    else:
        arguments = gdn_inputs((sum(lengths),), "cuda", slots=len(lengths), heads=(16, 32))
        arguments["offsets"] = offsets_of(lengths, "cuda")
    assert_same_bits(run(sb.gdn_decode, arguments), run(sb.gdn_decode, arguments, tuning=SPLITS[0]))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(1, (16, 32)), (3, (2, 10))], ids=["one", "three"])
def test_a_prefill_never_takes_the_records_of_the_one_before(batch, heads):
    """On Hopper the two kernels run side by side, call after call, in the same workspace. On 2 SMs they take turns."""
    calls = [gdn_inputs((batch, 3000), "cuda", heads=heads, seed=3 * seed) for seed in range(3)]
    expected = [run(sb.gdn_prefill, arguments, tuning=sb.Tuning(max_sms=2)) for arguments in calls]
    outs = [torch.empty_like(out) for out, _ in expected]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments, out in zip(calls, outs, strict=True):
            sb.gdn_prefill(**arguments, out=out)
    graph.replay()
    for arguments, out, results in zip(calls, outs, expected, strict=True):
        assert_same_bits((out, arguments["state"]), results)


@pytest.mark.gpu
@both
def test_a_graph_is_right_for_new_offsets_and_slots(operator):
    arguments = gdn_inputs((200,), "cuda", slots=4)
    arguments |= {"offsets": offsets_of([1, 1, 1], "cuda"), "slots": indices([0, 1, 2], "cuda")}
    run(operator, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = operator(**arguments)
    for lengths, slots in ([130, 0, 70], [3, 1, 0]), ([2, 65, 64], [1, -1, 2]):
        arguments["offsets"].copy_(offsets_of(lengths, "cuda"))
        arguments["slots"].copy_(indices(slots, "cuda"))
        eager = run(operator, arguments)
        graph.replay()
        assert_same_bits((out, arguments["state"]), eager)


@pytest.mark.parametrize("state", [BF16, F32], ids=name)
def test_rolling_back_to_a_snapshot_equals_never_having_gone_on(device, state):
    arguments = gdn_inputs((2, 4), device, slots=10, state=state)
    plain = run(sb.gdn_decode, cut(arguments, slice(None), indices([0, 1, 3], device)))
    steps = indices([[0, 2, 3, 4], [5, 6, 1, 7]], device)  # each also overwrites the slot that it starts from
    sb.gdn_decode(**arguments, snapshot_slots=steps, update_state=False)
    out, pool = run(sb.gdn_decode, cut(arguments, slice(None), slice(3, 4)), slots=steps[:, 1])
    assert_same_bits((out, pool[steps[:, 1]]), (plain[0][:, 2:], plain[1][:2]))


def test_only_the_steps_taken_reach_the_snapshots(device):
    arguments = gdn_inputs((2, 2), device, slots=8, state=BF16) | {"slots": indices([7, 5], device)}
    before = normal((2, 4, 2, 128, 128), device, 9).to(BF16)
    _, state, snapshots = run(sb.gdn_decode, arguments, snapshots=before)
    _, first = run(sb.gdn_decode, cut(arguments, slice(None), slice(1)))
    assert_same_bits(snapshots, torch.cat([first[[7, 5], None], state[[7, 5], None], before[:, 2:]], 1))


@both
def test_padded_rows_touch_nothing(device, operator):
    arguments = gdn_inputs((4, 3), device, slots=3)
    out, state = run(operator, cut(arguments, slice(0, 4, 2)), slots=indices([0, 2], device))
    for tokens in filter(arguments.__contains__, TOKENS):
        arguments[tokens][1::2] = math.nan
    padded, pool = run(operator, arguments, slots=indices([0, -1, 2, -1], device))
    assert_same_bits((padded[::2], padded[1::2], pool), (out, torch.zeros_like(out), state))
    assert_same_bits(pool[1], arguments["state"][1])


@both
def test_a_slot_past_4_gib_with_a_gap_behind_it(device, operator):
    """Only the slot's own pages are ever touched, so the host needs no such memory."""
    arguments = gdn_inputs((1, 2), device, heads=(16, 32), state=BF16)
    expected = run(operator, arguments)
    pool = torch.empty(4097, 33, 128, 128, dtype=BF16, device=device)[:, :32]
    pool[4096] = arguments["state"][0]
    out = operator(**arguments | {"state": pool}, slots=indices([4096], device))
    assert_same_bits((out, pool[4096:]), expected)


@both
def test_empty_sequences_keep_their_state(device, operator):
    arguments = gdn_inputs((128,), device, slots=5) | {"offsets": indices([0, 0, 1, 65, 65, 128], device)}
    results = run(operator, arguments)
    assert_close(results, exact(operator, arguments), LIMITS[operator])
    assert_same_bits(results[1][[0, 3]], arguments["state"][[0, 3]])
    for tokens in (0, 3), (2, 0):
        empty = gdn_inputs(tokens, device)
        assert_same_bits(run(operator, empty)[1], empty["state"])


@both
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])])
def test_wild_indices_stay_inside_the_tensors(device, operator):
    """The guards are checked, and the one sequence that makes sense is right."""
    arguments = gdn_inputs((150,), device, slots=3)
    out, state = run(operator, cut(arguments, None, slice(70)))
    offsets = wild_offsets(device)
    wild = run(operator, arguments, offsets=offsets, slots=indices([0, 3, 1, 2**32, -(2**32) + 1], device, torch.int64))
    assert_same_bits((wild[0][None, :70], wild[1]), (out, state))


@both
def test_extreme_decay(device, operator):
    arguments = gdn_inputs((1, 192), device)
    arguments["g"][:, :64] = math.log(1e-12)
    arguments["g"][:, 100], arguments["g"][:, 140] = -math.inf, -1e30
    assert_close(run(operator, arguments), exact(operator, arguments), LIMITS[operator])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
def test_prefill_then_decode_matches_prefill(device, dtype):
    arguments = gdn_inputs((1, 128), device, dtype=dtype)
    arguments["q"] *= 10
    arguments["k"] *= 10
    arguments["k"][:, [5, 126]] = 0
    arguments["v"][:, 5] = 500
    arguments["state"] = arguments["state"].tril()
    whole, state = run(sb.gdn_prefill, arguments)
    assert relative_error(whole, exact(sb.gdn_prefill, arguments)[0]) <= 1e-2
    sb.gdn_prefill(**cut(arguments, slice(None), slice(127)))
    last = sb.gdn_decode(**cut(arguments, slice(None), slice(127, None)))
    assert relative_error(last, whole[:, 127:].double()) <= 1e-2
    assert relative_error(arguments["state"], state.double()) <= 1e-2


def assert_agrees(operator, peer, device, decay):
    """The peers' states are [K, V]. The dimensions differ, so that a mix-up can't pass."""
    arguments = gdn_inputs((2, 100), device, heads=(2, 4), dims=(128, 64))
    arguments["g"] *= math.log(decay) / arguments["g"].mean()
    q, k, v, g, beta, state = arguments.values()
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    options = {"initial_state": state.mT.contiguous(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = peer(q, k, v.contiguous(), g=g, beta=beta.contiguous(), **options)
    out, state = run(operator, arguments)
    assert relative_error(out, expected[0].double()) <= LIMITS[operator]
    assert relative_error(state, expected[1].mT.double()) <= LIMITS[operator]


@both
@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_agrees_with_transformers(device, operator, decay):
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    form = "recurrent" if operator is sb.gdn_decode else "chunk"
    reference = inspect.unwrap(getattr(model, f"torch_{form}_gated_delta_rule"))  # and not a kernel in its place
    assert_agrees(operator, lambda *x, **options: reference(*(each.float() for each in x), **options), device, decay)


@pytest.mark.gpu
@both
def test_agrees_with_fla(operator):
    """Its recurrent form, which is the more accurate one and needs no autotuning."""
    fla = pytest.importorskip("fla.ops.gated_delta_rule")
    for decay in 0.5, 0.9999:
        assert_agrees(operator, fla.fused_recurrent_gated_delta_rule, "cuda", decay)


def test_from_sm_100_on_the_products_are_paired(tmp_path):
    """There is no paired sum, which ptxas would fuse with a product, and so change the bits."""
    kernel, *_ = sb.runtime.gdn_decode_kernels((1, 1, 1, 64), (1, 1, 1, 64), "bfloat16", "float32")
    (tmp_path / "kernel.cubin").write_bytes(sb.runtime.compile(kernel, "sm_100a").cubin)
    listing = disassemble(tmp_path / "kernel.cubin")
    assert [each in listing for each in ("FMUL2", "FFMA2", "FADD2")] == [True, True, False]
