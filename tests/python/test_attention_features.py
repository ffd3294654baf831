"""The manual's table of attention's features: every pair computes the right result, or is refused as it says."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import samebits as sb
from attention_support import Batch, Kind, assert_right, in_mxfp8
from samebits import reference
from support import BF16, E4M3, assert_within, indices, normal

FEATURES = (
    "Packed queries",
    "Packed keys",
    "Paged keys",
    "Masks",
    "Positions",
    "Sinks",
    "Softcap",
    "Wide heads",
    "FP8 cache",
    "FP8 queries",
    "Per-head scales",
    "MXFP8",
    "FP8 output",
)
IN_EVERY_CALL = ("Grouped heads", "Padding", "LSE", "Amax")
MANUAL = Path(__file__).parents[2] / "docs" / "attention.md"


def table():
    """Each feature, and those that it is refused with."""
    section = MANUAL.read_text().split("## Features together")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", section, re.M)[2:]]
    return {feature: set(filter(None, refused.split(", "))) for feature, _, refused in rows}


def test_the_table_has_every_feature_and_is_symmetric():
    refused = table()
    assert set(refused) == {*FEATURES, *IN_EVERY_CALL}
    assert all(feature in refused[other] for feature, others in refused.items() for other in others)
    assert not any(refused[feature] for feature in IN_EVERY_CALL)


def call_with(features, device):
    """A batch and its call."""
    has = set(features).__contains__
    kv_type = E4M3 if has("FP8 cache") or has("FP8 queries") or has("Per-head scales") else BF16
    dim = 256 if has("Wide heads") else 128
    types = E4M3 if has("FP8 queries") else BF16, kv_type, kv_type
    kind = Kind(types, dim, dim, E4M3 if has("FP8 output") else BF16, has("Softcap"))
    options = {"causal": True, "window": (1050, None)} if has("Masks") else {}
    if has("Sinks"):
        options["sinks"] = 3 + normal((4,), device, 4)
    positions = [1000, 5, 2**20] if has("Positions") else None
    batch = Batch.of(
        kind, device, [1, 0, 9], [1100, 3, 40], positions=positions, per_head=has("Per-head scales"), **options
    )
    kv_form = 16 if has("Paged keys") else "packed" if has("Packed keys") else "dense"
    call = batch.call("packed" if has("Packed queries") else "dense", kv_form, fill=0)
    if has("Packed keys") and has("Paged keys"):
        call.arguments["kv_offsets"] = indices([0, 1100, 1103, 1143], device)
    if has("MXFP8"):  # beside another format it takes only v
        call.arguments["v"] = in_mxfp8("v", normal(call.arguments["v"].shape, device, 5))
        call.arguments.update({key: in_mxfp8(key, call.arguments[key]) for key in "qk" if kv_type == BF16})
    return batch, call


@pytest.mark.parametrize("pair", list(itertools.combinations(FEATURES, 2)), ids=" + ".join)
def test_a_pair_combines_or_is_refused(device, pair):
    batch, call = call_with(pair, device)
    if pair[1] in table()[pair[0]]:
        with pytest.raises((TypeError, ValueError), match=r"mxfp8|page_table"):
            call.run()
        return

    out_scale = 16.0 if "FP8 output" in pair else 1.0
    if "MXFP8" in pair:  # V's scales follow the layout, so the reference takes that too
        out, lse, amax = sb.attention(**call.arguments, out_scale=out_scale, return_amax=True)
        given = {key: x for key, x in call.arguments.items() if key not in ("out_dtype", "return_lse")}
        given |= {key: reference.values(given[key]).to(BF16) for key in "qkv"}
        assert_right(out, lse, out_scale=out_scale, **given)
    else:
        out, lse, amax = call.run(out_scale=out_scale, return_amax=True)
        batch.assert_right(out, lse, out_scale)
    largest = out.double().abs().max() / out_scale
    assert_within(amax, largest, torch.finfo(out.dtype).eps * largest, "amax")
