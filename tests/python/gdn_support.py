"""Inputs for Gated DeltaNet and its convolution, and calls that leave their arguments alone."""

import itertools

import torch

import emulation
import samebits as sb
from samebits import reference
from support import BF16, F32, Guarded, assert_same_bits, bits, indices, moved, normal, on_gpu

TOKENS = ("q", "k", "v", "g", "beta", "x")  # the arguments that have a token axis
WRITTEN = ("state", "snapshots")
SPLITS = tuple(sb.Tuning(split=split) for split in (1, 2, 3))


def gdn_inputs(tokens, device, *, slots=None, heads=(1, 2), dims=(128, 128), dtype=BF16, state=F32, mean=0.0, seed=0):
    """`tokens` is (B, T) or (T,). q, k and v are views of one buffer, as in a model. The decay is from 0.6 to 1."""
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    widths = [key_heads * key_dim, key_heads * key_dim, value_heads * value_dim]
    q, k, v = normal((*tokens, sum(widths)), device, seed, mean).to(dtype).split(widths, -1)
    gates = normal((*tokens, 2, value_heads), device, seed + 1).sigmoid()
    return {
        "q": q.unflatten(-1, (key_heads, key_dim)),
        "k": k.unflatten(-1, (key_heads, key_dim)),
        "v": v.unflatten(-1, (value_heads, value_dim)),
        "g": -0.5 * gates[..., 0, :] ** 4,
        "beta": gates[..., 1, :],
        "state": normal((tokens[0] if slots is None else slots, value_heads, value_dim, key_dim), device, seed + 2).to(
            state
        ),
    }


def conv_inputs(tokens, device, *, slots=None, channels=520, width=4, history=3, dtype=BF16, weight=BF16, seed=0):
    return {
        "x": normal((*tokens, channels), device, seed).to(dtype),
        "weight": normal((channels, width), device, seed + 1).to(weight),
        "state": normal((tokens[0] if slots is None else slots, channels, history), device, seed + 2).to(dtype),
        "activation": "silu",
    }


def offsets_of(lengths, device, first=0):
    return indices(list(itertools.accumulate(lengths, initial=first)), device)


def mixed_spans(device, longest):
    """The token axes and index arrays of a packed batch in a pool of 4 slots. It has rows before and after its
    sequences, a long sequence, an empty one, one that is padding, and one that starts from zeros."""
    return (3 + longest + 6 + 2,), {
        "offsets": offsets_of([longest, 0, 2, 4], device, 3),
        "slots": indices([2, 3, -1, 0], device),
        "has_state": indices([1, 1, 1, 0], device),
    }


def wild_offsets(device):
    """Only the first of their five sequences makes sense. They fall only on a GPU, because the CPU refuses that."""
    rest = [2**40, 90, 2**31, 100] if on_gpu(device) else [150, 2**31, 2**40, 2**40]
    return indices([-(2**40), 70, *rest], device, torch.int64)


def cut(arguments, *index):
    """The same call on some of the tokens."""
    return {name: value[index] if name in TOKENS else value for name, value in arguments.items()}


def run(operator, arguments, device=None, **options):
    """The output, the state and any snapshots of a call that writes to guarded copies, and not to `arguments`."""
    arguments = {name: moved(value, device) if device else value for name, value in (arguments | options).items()}
    tokens = arguments.get("v", arguments.get("x"))
    layouts = arguments.pop("layouts", {})
    guarded = {"out": Guarded(tokens.shape, tokens.dtype, tokens.device, layouts.get("out", "dense"))}
    for name in filter(arguments.__contains__, WRITTEN):
        source = arguments[name]
        guarded[name] = Guarded(source.shape, source.dtype, source.device, layouts.get("state", "dense"))
        bits(guarded[name].tensor).copy_(bits(source))
    operator(**arguments | {name: each.tensor for name, each in guarded.items()})
    for each in guarded.values():
        each.assert_guards_intact()
    return tuple(each.tensor for each in guarded.values())


def on_a_gpu(results):
    """A real one, or the emulated one."""
    return results[0].is_cuda or emulation.active()


def assert_replayable(operator, arguments, results):
    """On a GPU, the results have the CPU's bits."""
    if on_a_gpu(results):
        with emulation.real_cpu():
            assert_same_bits(results, run(operator, arguments, "cpu"), "the CPU's")


def exact(operator, arguments):
    """What `run` returns, in FP64."""
    return getattr(reference, operator.__name__)(**{key: value for key, value in arguments.items() if key != "layouts"})


def random_sequences(random, device, longest):
    """The token axes, the pool's size and the index arrays of a dense or packed batch, with some padding."""
    count, options = random.randint(1, 4), {}
    index_type = random.choice([torch.int32, torch.int64])
    lengths = [random.choice([0, 1, 2, 3, 4, *(random.randint(1, longest) for _ in range(5))]) for _ in range(count)]
    lengths[random.randrange(count)] = random.choice([1, 4, random.randint(1, longest), longest])
    tokens = count, max(lengths)
    if random.random() < 0.6:
        first = random.choice([0, 0, 3])
        options["offsets"] = offsets_of(lengths, device, first).to(index_type)
        tokens = (first + sum(lengths) + random.choice([0, 0, 5]),)
    if random.random() < 0.7:
        slots = [random.choice([slot] * 6 + [-1, 2**20]) for slot in random.sample(range(count + 1), count)]
        options["slots"] = indices(slots, device, index_type)
    if random.random() < 0.5:
        flags = [random.random() < 0.5 for _ in range(count)]
        options["has_state"] = indices(flags, device, random.choice([torch.bool, index_type]))
    options["update_state"] = random.random() < 0.85
    return tokens, count, options


def add_random_snapshots(random, arguments, tokens, count):
    """Dense ones, or slots past the sequences' own. Some of a packed sequence's steps may go unsaved."""
    state = arguments["state"]
    steps = tokens[1] + random.randint(0, 1) if len(tokens) == 2 else random.randint(1, 5)
    if steps > 20 or random.random() < 0.4:
        return
    if random.random() < 0.5:
        arguments["snapshots"] = state.new_ones(count, steps, *state.shape[1:])
        return
    slots = [random.choice([len(state) + i] * 3 + [-1]) for i in range(count * steps)]
    arguments["snapshot_slots"] = indices(slots, state.device).view(steps, count).T
    arguments["state"] = torch.cat([state, state.new_ones(count * steps, *state.shape[1:])])


DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "a_log", "dt_bias", "x", "weight", "bias")


def gradients(function, grad, arguments, dtype=None, **options):
    """By name, through autograd. With a `dtype`, the inputs are converted to it first."""
    arguments = arguments | options | {"update_state": False}
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    leaves = {name: arguments[name].detach().to(dtype).requires_grad_() for name in names}
    out = function(**arguments | leaves)
    out = out[0] if isinstance(out, tuple) else out
    found = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype), materialize_grads=True)
    return dict(zip(names, found, strict=True))


def exact_gradients(operator, grad, arguments):
    """By name, from the FP64 reference of this backward operator."""
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    arguments = {name: value for name, value in arguments.items() if name != "update_state"}
    return dict(zip(names, getattr(reference, operator.__name__)(grad, **arguments), strict=True))


def assert_reference_is_autograds(forward, backward, grad, arguments):
    """For a call on three packed sequences."""
    arguments = arguments | {"slots": indices([2, -1, 0], "cpu"), "has_state": indices([1, 1, 0], "cpu")}
    expected = gradients(getattr(reference, forward.__name__), grad, arguments, torch.float64)
    assert_accurate(exact_gradients(backward, grad, arguments), expected, 1e-12)


def assert_accurate(actual, expected, limit):
    """Each gradient's relative error. That of a weight is a sum that may cancel, and gets more room."""
    errors = {name: (actual[name].double() - exact).norm() / (exact.norm() + 1e-30) for name, exact in expected.items()}
    limits = {name: limit * (5 if name in ("a_log", "dt_bias") else 1) for name in errors}
    assert all(errors[name] <= limits[name] for name in errors), {name: float(each) for name, each in errors.items()}
