"""Strides and alignment change no bits, and a call writes nothing outside its outputs."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from strategies import SUBJECTS, every, layouts, sizes
from support import Guarded, assert_same_bits, bits


def drawn_call(subject, data, device):
    rank = data.draw(sizes(subject.rank), label="rank")
    rows = data.draw(st.tuples(*[sizes(round(subject.most_rows ** (1 / rank)))] * rank), label="rows")
    return subject.build(data.draw, rows, device)


def relaid(subject, data, key, x, guards):
    """A copy of an argument in a drawn layout, among NaN. `out` holds only NaN."""
    if isinstance(x, sb.Quantized):
        scale = relaid(subject, data, f"{key}.scale", x.scale, guards)
        return replace(x, data=relaid(subject, data, key, x.data, guards), scale=scale)
    if not torch.is_tensor(x):
        return x
    dense_rows = key in subject.dense_rows
    layout = data.draw(layouts(x.shape, dense_rows=dense_rows, aligned=dense_rows and key == "state"), label=key)
    guards.append(Guarded(x.shape, x.dtype, x.device, layout))
    if not key.startswith("out"):
        bits(guards[-1].tensor).copy_(bits(x))
    return guards[-1].tensor


@every(SUBJECTS)
@given(data=st.data())
def test_any_layout_gives_the_bits_of_the_dense_call(device, subject, data):
    arguments, guards = drawn_call(subject, data, device), []
    expected = subject.dense_results(arguments)
    if subject.has_out:
        format = arguments.get("out_format")
        arguments["out"] = sb.Quantized(*expected, format) if format else expected[0]
    arguments = {key: relaid(subject, data, key, x, guards) for key, x in arguments.items()}
    assert_same_bits(subject.results(arguments), expected)
    for guard in guards:
        guard.assert_guards_intact()


@every([subject for subject in SUBJECTS if subject.operator in (sb.scan, sb.softmax, sb.rms_norm)])
@given(data=st.data())
def test_in_place_in_any_layout(device, subject, data):
    arguments, guards = drawn_call(subject, data, device), []
    expected = subject.dense_results(arguments)
    x = relaid(subject, data, "x", arguments["x"], guards)
    results = subject.results(arguments | {"x": x, "out": x})
    assert results[0] is x
    assert_same_bits(results, expected)
    guards[0].assert_guards_intact()
