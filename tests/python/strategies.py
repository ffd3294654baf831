"""What Hypothesis draws for the tests of strides, splits and batches.

Types, features, head sizes and the row operators' lengths select a kernel, and each takes seconds to compile for a GPU.
So they are fixed for each test, and only the other sizes and the strides are drawn.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import moe_support
import samebits as sb
from attention_support import GROUPS, KINDS, KV_FORMS, Q_FORMS, Batch
from gdn_support import TOKENS, conv_inputs, gdn_inputs
from gemm_support import EVERY_FORMAT, FORMATS, MXFP4, MXFP8, NVFP4, SQUARE, TENSOR, Case, label, parts, product, tuning
from scan_support import PIECE, random_input
from support import BF16, E4M3, F16, F32, Layout, name, normal, random_operand


def sizes(most, least=1):
    """Left to itself Hypothesis prefers small numbers, which never leave a first tile. Half of these count down."""
    return st.integers(least, most) | st.integers(0, most - least).map(lambda less: most - less)


def cuts(length, multiple=1):
    """Slices that cover `length`, and meet at multiples of `multiple`. Some may be empty."""
    places = st.lists(sizes(length // multiple, 0).map(lambda place: place * multiple), min_size=1, max_size=4)
    return places.map(lambda inside: [slice(*ends) for ends in itertools.pairwise([0, *sorted(inside), length])])


@st.composite
def layouts(draw, shape, *, dense_rows=False, aligned=False):
    """The axes in any order, with gaps. Half are aligned, since a GPU copies the others or reads them by element."""
    unit = 16 if aligned else draw(st.sampled_from([16, 1]))
    keep_last = bool(shape) and (dense_rows or draw(st.booleans()))
    order = [*draw(st.permutations(range(len(shape) - keep_last))), *[len(shape) - 1] * keep_last]
    strides, span = [0] * len(shape), 1 if dense_rows or unit > 1 else draw(st.integers(1, 3))
    for axis in reversed(order):
        strides[axis] = span
        span = (-(-span * max(shape[axis], 1) // unit) + draw(st.integers(0, 3))) * unit
    return Layout(tuple(strides), unit * draw(st.integers(0, 15)))


class Subject(NamedTuple):
    """An operator in one combination of types and features."""

    name: str
    operator: Callable
    build: Callable  # from `draw`, the shape of the rows and the device, to the arguments of a dense call
    per_row: tuple = ()  # the arguments whose first axis is that of the rows
    dense_rows: tuple = ()  # those whose last axis must have stride 1
    rank: int = 1  # of the shape of the rows, at most
    most_rows: int = 300
    has_out: bool = True

    def results(self, arguments):
        """Every tensor that a call returns or updates."""
        result = self.operator(**arguments)
        results = parts(result) if isinstance(result, sb.Quantized) else result
        results = (result,) if torch.is_tensor(result) else results
        return tuple(x for x in (*results, arguments.get("state")) if x is not None)

    def dense_results(self, arguments):
        """They leave the state in `arguments` alone."""
        return self.results({key: x.clone() if key == "state" else x for key, x in arguments.items()})


def every(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


# GEMM

ONE_TILE = tuning((64, 64))  # the planner would pick among twenty, each of which is a kernel
WIDER_TILE = tuning((64, 128))  # a transposed `b` is loaded 64 rows at a time, for the gates and the up values each
FUSED_GEMMS = [product(BF16, BF16, BF16, "swiglu", BF16), product(BF16, MXFP4, MXFP8)]
GROUPED_GEMMS = [variant._replace(grouped=True) for variant in EVERY_FORMAT]


def gemm_call(variant, draw, rows, device):
    """Groups may leave rows over."""
    seed, n, k = (draw(sizes(most), label=key) for key, most in {"seed": 99, "N": 280, "K": 400}.items())
    groups = [piece.stop - piece.start for piece in draw(cuts(*rows), label="groups")[:-1]] if variant.grouped else None
    case = Case(variant, seed, (*rows, n, k), groups)
    case.residual = variant.residual and case.residual.expand(case.shape).contiguous()
    return case.arguments(device) | {"tuning": WIDER_TILE if variant.activation else ONE_TILE}


def gemm_subject(variant):
    operator, per_row = (sb.grouped_gemm, ()) if variant.grouped else (sb.gemm, ("a", "residual"))
    return Subject(f"gemm_{label(variant)}", operator, partial(gemm_call, variant), per_row, ("out", "residual"))


def stacked_gemm_call(dtype, draw, rows, device):
    m, n, k = draw(st.tuples(sizes(70), sizes(9).map(lambda n: 8 * n), sizes(200)), label="M, N and K")
    a, b = random_operand((*rows, m, k), dtype, device, 1), random_operand((*rows, n, k), dtype, device, 2)
    return {"a": a, "b": b, "tuning": ONE_TILE}


def moe_call(formats, draw, rows, device):
    """One expert gives every token the same routing, and an id of -1 skips a slot."""
    top_k, experts = draw(sizes(4), label="top_k"), draw(sizes(5), label="experts")
    call = moe_support.layer(device, formats, tokens=rows[0], top_k=top_k, experts=experts, biased=True)
    return call | {
        "expert_ids": call["expert_ids"] - draw(st.integers(0, 1), label="shift of the ids"),
        "out_dtype": F32,
    }


# Quantization


def quantize_call(format, draw, rows, device):
    """A scale for the whole tensor is given, since a measured one depends on every row."""
    x = normal((*rows, 2 * draw(sizes(200), label="K / 2")), device, 0).mul(3).sinh().to(BF16)
    return {"x": x, "format": format, "scale": 0.37 if format in (TENSOR, NVFP4) else None}


def dequantize_call(format, draw, rows, device):
    return {"self": sb.quantize(**quantize_call(format, draw, rows, device))}


def quantize_subjects(format):
    own = () if format == SQUARE else ("x", "self")
    yield Subject(f"quantize_{format}", sb.quantize, partial(quantize_call, format), own, rank=2, has_out=False)
    yield Subject(f"dequantize_{format}", sb.Quantized.dequantize, partial(dequantize_call, format), own, rank=2)


# The row operators and scan


def row_call(operator, length, draw, rows, device):
    x, gate, residual = normal((3, *rows, length), device, 0).to(BF16)
    temperature = normal(rows, device, 1).exp()
    index = (temperature * 1000).long() % length
    filters = {"top_k": index % 50, "top_p": temperature.tanh(), "return_logprobs": True}
    return {
        sb.rms_norm: {"x": x, "weight": normal((length,), device, 2).to(BF16), "gate": gate, "residual": residual},
        sb.activation: {"x": x, "kind": "swiglu"},
        sb.softmax: {"x": x, "temperature": temperature},
        sb.log_softmax: {"x": x, "temperature": temperature, "out_dtype": F32},
        sb.top_k: {"x": x, "k": 8},
        sb.sample: {"logits": x, "seeds": index, "positions": index + 5, "temperature": temperature} | filters,
    }[operator]


def row_subject(operator, length):
    vectors = "x", "logits", "gate", "residual"
    per_row = *vectors, "temperature", "seeds", "positions", "top_k", "top_p"
    traits = {"rank": 3, "most_rows": min(300, 2 + 2**17 // length), "has_out": operator not in (sb.top_k, sb.sample)}
    build = partial(row_call, operator, length)
    return Subject(f"{operator.__name__}_{length}", operator, build, per_row, (*vectors, "weight", "out"), **traits)


def scan_call(options, draw, rows, device):
    length = draw(sizes(700) | sizes(3 * PIECE), label="length")
    offsets = torch.tensor([piece.stop for piece in draw(cuts(length), label="segments")], device=device)
    segments = {"offsets": offsets} if "offsets" in options else {}
    return {"x": random_input((*rows, length)).to(device)} | options | segments


# The recurrent operators


def recurrent_call(inputs, draw, rows, device):
    return inputs((*rows, draw(sizes(70), label="tokens")), device)


RECURRENT = {
    "gdn_decode": (sb.gdn_decode, gdn_inputs),
    "gdn_decode_bf16_state": (sb.gdn_decode, partial(gdn_inputs, state=BF16)),
    "gdn_prefill": (sb.gdn_prefill, gdn_inputs),
    "causal_conv1d": (sb.causal_conv1d, conv_inputs),
}
every_recurrent = pytest.mark.parametrize(("operator", "inputs"), RECURRENT.values(), ids=RECURRENT)


def recurrent_subject(name, operator, inputs):
    dense_rows = () if operator is sb.causal_conv1d else ("q", "k", "v", "state", "out")
    return Subject(name, operator, partial(recurrent_call, inputs), (*TOKENS, "state"), dense_rows, most_rows=6)


# Attention

FORMS = st.tuples(st.sampled_from(Q_FORMS), st.sampled_from(["dense", "packed", *KV_FORMS]))


def every_kind_of_attention(test):
    """There are many kinds, so each gets fewer examples."""
    return pytest.mark.parametrize("kind", KINDS, ids=str)(settings(max_examples=5)(test))


def attention_batch(kind, draw, device, **fixed):
    """Prefills, chunks, single tokens and empty sequences. One has keys in at least two segments."""
    group, kv_heads = draw(st.sampled_from(GROUPS), label="group"), draw(st.integers(1, 2), label="KV heads")
    most_rows, most_keys = (1600, 3300) if device == "cuda" else (400, 1300)
    queries, keys = st.integers(0, 8) | sizes(most_rows // (group * kv_heads + 3)), st.integers(0, 130)
    lengths = draw(st.lists(st.tuples(queries, keys | sizes(most_keys - 1000)), max_size=3), label="queries and keys")
    long = draw(st.tuples(queries.filter(bool), sizes(most_keys, 1025)), label="a long one")
    lengths.insert(draw(sizes(len(lengths), 0), label="its place"), long)
    side = st.none() | st.integers(0, 40) | sizes(1500)
    options = {
        "causal": st.booleans(),
        "window": st.none() | st.tuples(side, side),
        "align": st.sampled_from(["bottom_right"] * 3 + ["top_left"]),
        "scale": st.sampled_from([None] * 4 + [0.05, 0.0, -0.1]),
        "sinks": st.sampled_from([None, BF16, F16, F32]),
        "positions": st.none() | st.tuples(*[sizes(5000, 0) | st.just(2**30 + 77)] * len(lengths)),
        "per_head": st.booleans(),
        "seed": st.integers(0, 999),  # of the values, the padding and the pages
    }
    options = draw(st.fixed_dictionaries(options), label="options") | fixed
    options["sinks"] = options["sinks"] and (2 * normal((group * kv_heads,), device, 4)).to(options["sinks"])
    return Batch.of(kind, device, *map(list, zip(*lengths, strict=True)), heads=(group * kv_heads, kv_heads), **options)


def attention_call(kind, draw, rows, device):
    return attention_batch(kind, draw, device).call(*draw(FORMS, label="forms")).arguments


SCANS = {"scan": {}, "scan_reverse": {"reverse": True, "exclusive": True}, "scan_segments": {"offsets": None}}
MOES = [moe_support.PLAIN, moe_support.BLOCKS, (TENSOR, TENSOR), (NVFP4, NVFP4)]
ROUTED = "x", "expert_ids", "expert_weights"
ROW_OPERATORS = sb.rms_norm, sb.activation, sb.softmax, sb.log_softmax, sb.top_k, sb.sample
SUBJECTS = [
    *map(gemm_subject, EVERY_FORMAT + FUSED_GEMMS + GROUPED_GEMMS),
    *(
        Subject(f"stacked_gemm_{name(dtype)}", sb.gemm, partial(stacked_gemm_call, dtype), ("a", "b"), ("out",), 2, 9)
        for dtype in (BF16, E4M3)
    ),
    *(Subject(f"moe_{name(formats)}", sb.moe, partial(moe_call, formats), ROUTED, ("out",)) for formats in MOES),
    *(Subject(f"attention_{kind}", sb.attention, partial(attention_call, kind), (), ("out",)) for kind in KINDS[:3]),
    *(subject for format in FORMATS for subject in quantize_subjects(format)),
    *(row_subject(operator, length) for operator in ROW_OPERATORS for length in (128, 2880, 20000)),
    *(recurrent_subject(key, *pair) for key, pair in RECURRENT.items()),
    *(Subject(key, sb.scan, partial(scan_call, each), ("x",), rank=2, most_rows=40) for key, each in SCANS.items()),
]
