"""The recurrent operators refuse bad input by name, value and rule, and leave the state and `out` untouched."""

import math

import numpy as np
import pytest
import torch

import samebits as sb
from emulation import real_cpu
from gdn_support import conv_inputs, gdn_inputs
from samebits import runtime
from support import BF16, F16, F32, assert_same_bits, laid_out

I32 = torch.int32

# An exception, what its message says, and the changes to a good call `a`. `z(*shape, dtype=BF16)` makes zeros.
SEQUENCES = [
    (TypeError, "slots has type f32", lambda a, z: {"slots": z(2, dtype=F32)}),
    (ValueError, r"slots has shape \[3\]; it must be \[2\]", lambda a, z: {"slots": z(3, dtype=I32)}),
    (TypeError, "has_state has type bf16; it must be boolean, i32 or i64", lambda a, z: {"has_state": z(2)}),
    (ValueError, r"it must be \[B, T, .*\] with offsets", lambda a, z: {"offsets": z(3, dtype=I32)}),
    (ValueError, r"state has shape \[1, .*it must be \[2, .*more slots", lambda a, z: {"state": a["state"][:1]}),
    (ValueError, "state has shape .*; it must be", lambda a, z: {"state": a["state"].mT.contiguous()}),
    (ValueError, "state has .* must not overlap itself", lambda a, z: {"state": a["state"][:1].expand_as(a["state"])}),
    (TypeError, "update_state is of type", lambda a, z: {"update_state": "no"}),
    (ValueError, "out has shape", lambda a, z: {"out": a["out"][:1]}),
    (TypeError, "out has type f16", lambda a, z: {"out": a["out"].to(F16)}),
    (ValueError, "out at .* overlaps", lambda a, z: {"out": a.get("v", a.get("x"))}),
]


def snapshots(a, steps):
    return a["state"].new_zeros(2, steps, *a["state"].shape[1:])


SNAPSHOTS = [
    (ValueError, r"snapshots has shape \[2, 2, .*it must be \[2, 3, ", lambda a, z: {"snapshots": snapshots(a, 2)}),
    (TypeError, "snapshots has type f16", lambda a, z: {"snapshots": snapshots(a, 3).to(F16)}),
    (
        ValueError,
        r"snapshot_slots has shape \[6\]; it must be \[2, 3\]",
        lambda a, z: {"snapshot_slots": z(6, dtype=I32)},
    ),
    (ValueError, "both given", lambda a, z: {"snapshots": snapshots(a, 3), "snapshot_slots": z(2, 3, dtype=I32)}),
    (
        ValueError,
        "snapshots at .* overlaps state",
        lambda a, z: {"snapshots": (s := snapshots(a, 3)), "state": s[:, 1]},
    ),
]
GDN = [
    (TypeError, "q has type f32", lambda a, z: {"q": a["q"].float()}),
    (TypeError, "v has type f16; it must be bf16", lambda a, z: {"v": a["v"].to(F16)}),
    (TypeError, "state has type f16; it must be bf16 or f32", lambda a, z: {"state": a["state"].to(F16)}),
    (sb.UnsupportedError, r"q has shape \[2, 3, 2, 96\]; .* 64, 128 or 256", lambda a, z: {"q": z(2, 3, 2, 96)}),
    (ValueError, r"k has shape \[2, 3, 1, 128\]", lambda a, z: {"k": z(2, 3, 1, 128)}),
    (ValueError, r"v has shape \[2, 4, 4, 64\]; it must be \[2, 3, 4, 64\]", lambda a, z: {"v": z(2, 4, 4, 64)}),
    (ValueError, "v has 3 heads and q has 2", lambda a, z: {"v": z(2, 3, 3, 64)}),
    (ValueError, r"g has shape \[2, 3, 2\]; it must be \[2, 3, 4\]", lambda a, z: {"g": z(2, 3, 2)}),
    (ValueError, "k has strides .* stride 1", lambda a, z: {"k": laid_out(a["k"], "stepped")}),
    (ValueError, "state has strides .* stride 1", lambda a, z: {"state": laid_out(a["state"], "transposed")}),
    (ValueError, "state is at .* multiple of 16 bytes", lambda a, z: {"state": laid_out(a["state"], "misaligned")}),
    (ValueError, "state is at .* multiple of 16 bytes", lambda a, z: {"state": laid_out(a["state"], "odd_stride")}),
    (ValueError, "a_log is given alone", lambda a, z: {"a_log": z(4)}),
    (ValueError, r"dt_bias has shape \[2\]; it must be \[4\]", lambda a, z: {"a_log": z(4), "dt_bias": z(2)}),
    (ValueError, "scale is nan", lambda a, z: {"scale": math.nan}),
    (ValueError, "tuning.split is 4", lambda a, z: {"tuning": sb.Tuning(split=4)}),
]
DECODE = [
    (ValueError, "snapshots is at .* 16 bytes", lambda a, z: {"snapshots": laid_out(snapshots(a, 3), "misaligned")})
]
CONV = [
    (ValueError, r"weight has shape \[520, 1, 4\]; it must be \[520, W\]", lambda a, z: {"weight": z(520, 1, 4)}),
    (ValueError, r"weight has shape \[520, 5\]; .* from 2 to 4", lambda a, z: {"weight": z(520, 5)}),
    (TypeError, "state has type f32; it must be bf16", lambda a, z: {"state": a["state"].float()}),
    (ValueError, r"state has shape \[2, 520, 2\]; it must be \[2, 520, 3\]", lambda a, z: {"state": z(2, 520, 2)}),
    (ValueError, r"bias has shape \[5\]", lambda a, z: {"bias": z(5)}),
    (ValueError, "activation .*; it must be silu or none", lambda a, z: {"activation": "relu"}),
]
CASES = {
    sb.gdn_decode: SEQUENCES + SNAPSHOTS + GDN + DECODE,
    sb.gdn_prefill: SEQUENCES + GDN,
    sb.causal_conv1d: SEQUENCES + SNAPSHOTS + CONV,
}


@pytest.mark.parametrize("operator", CASES, ids=lambda operator: operator.__name__)
def test_refusals(device, operator):
    is_conv = operator is sb.causal_conv1d
    good = conv_inputs((2, 3), device) if is_conv else gdn_inputs((2, 3), device, heads=(2, 4), dims=(128, 64))
    good["out"] = torch.ones_like(good["x" if is_conv else "v"])
    before = good["out"].clone(), good["state"].clone()
    for exception, message, change in CASES[operator]:
        changes = change(good, lambda *shape, dtype=BF16: torch.zeros(shape, dtype=dtype, device=device))
        with pytest.raises(exception, match=message):
            operator(**good | changes)
        assert_same_bits((good["out"], good["state"]), before, message)
    operator(**good)
    assert not torch.equal(good["state"], before[1])


def test_a_read_only_state_is_refused_unless_it_is_only_read():
    x, weight, state = np.ones((1, 1, 4), np.float32), np.ones((4, 3), np.float32), np.ones((1, 4, 2), np.float32)
    state.flags.writeable = False
    with pytest.raises(ValueError, match="state is read-only"):
        sb.causal_conv1d(x, weight, state)
    assert sb.causal_conv1d(x, weight, state, update_state=False, has_state=np.array([True])).tolist() == [[[3.0] * 4]]


def test_pytorch_learns_that_the_state_changed():
    arguments = conv_inputs((1, 1), "cpu")
    version = arguments["state"]._version
    sb.causal_conv1d(**arguments)
    assert arguments["state"]._version > version


def test_the_workspace_is_linear_in_the_tokens_and_the_kernels_are_few():
    q, v = (1, 8192, 16, 128), (1, 8192, 32, 128)
    assert 0 < runtime.gdn_prefill_workspace_bytes(q, v) < 0.7 * 2 * math.prod(v)
    assert runtime.gdn_prefill_workspace_bytes(q[1:], v[1:], sequences=8) < 0.8 * 2 * math.prod(v)
    assert len(runtime.gdn_prefill_kernels(q, v, "bfloat16", "float32")) == 2
    assert len(runtime.gdn_decode_kernels(q, v, "bfloat16", "float32")) == 3
    assert ["adjacent_steps" in each.name for each in runtime.causal_conv1d_kernels(8192, 4, "bfloat16")] == [True] * 2


@pytest.mark.parametrize("operator", [sb.gdn_decode, sb.causal_conv1d])
@pytest.mark.parametrize(
    ("message", "indices"),
    [
        (r"offsets\[2\] is 2 after 3; offsets must not decrease", {"offsets": [0, 3, 2]}),
        ("sequences 0 and 1 both name slot 2 of state", {"slots": [2, 2]}),
        ("sequences 0 and 1 both name slot 1 of state", {"snapshot_slots": [[1], [2]]}),
    ],
)
@real_cpu()
def test_the_cpu_refuses_sequences_that_would_write_over_each_other(operator, message, indices):
    arguments = (gdn_inputs if operator is sb.gdn_decode else conv_inputs)((4,), "cpu", slots=3)
    arguments |= {name: torch.tensor(entries) for name, entries in ({"offsets": [0, 2, 4]} | indices).items()}
    before = arguments["state"].clone()
    with pytest.raises(ValueError, match=message):
        operator(**arguments)
    assert_same_bits(arguments["state"], before)


def test_sequences_may_share_a_slot_that_is_only_read():
    arguments = conv_inputs((2, 4), "cpu", slots=2)
    shared = sb.causal_conv1d(**arguments, slots=torch.tensor([1, 1]), update_state=False)
    arguments["state"][0] = arguments["state"][1]
    assert_same_bits(shared, sb.causal_conv1d(**arguments))
