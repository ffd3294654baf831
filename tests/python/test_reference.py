"""The FP64 references give the same results on NumPy as on PyTorch, and gradients through PyTorch."""

from dataclasses import replace

import pytest
import torch

import samebits as sb
from gdn_support import conv_inputs, gdn_inputs
from gemm_support import FORMATS, GPT_OSS, KINDS, assert_same_result
from samebits import reference
from samebits.check.gpu import _convert, _to_array
from support import BF16, assert_same_bits, bits, dequantized, indices, moved, normal


def floats(*shape):
    return normal(shape, "cpu", sum(shape)).double()


def ints(*entries):
    return indices(entries, "cpu", torch.int64)


POOL = {"offsets": ints(0, 3, 3, 5), "slots": ints(2, 0, 1), "has_state": ints(1, 1, 0)}
POOL |= {"snapshot_slots": ints([3], [-1], [4])}
RAW_GATES = {"a_log": floats(2), "dt_bias": floats(2) / 2}
EPILOGUE = {"alpha": 0.5, "bias": floats(6), "activation": GPT_OSS, "residual": floats(5, 3)}
QKV = {"q": floats(2, 5, 4, 3), "k": floats(2, 3, 2, 3), "v": floats(2, 3, 2, 2), "causal": True}
EXPERTS = {
    "w_gate_up": floats(3, 4, 5),
    "w_down": floats(3, 5, 2),
    "gate_up_bias": floats(3, 4),
    "down_bias": floats(3, 5),
}
CALLS = [
    (reference.gemm, {"a": floats(5, 4), "b": floats(6, 4)} | EPILOGUE),
    (reference.grouped_gemm, {"a": floats(5, 4), "b": floats(3, 6, 4), "offsets": ints(1, 2, 2, 4)} | EPILOGUE),
    (reference.moe, {"x": floats(2, 5), "expert_ids": ints([0, 0], [2, -1]), "expert_weights": floats(2, 2)} | EXPERTS),
    (reference.attention, QKV),  # its first two rows see no key
    (reference.attention, QKV | {"sinks": floats(4), "softcap": 2.0, "window": (1, None), "return_lse": True}),
    (reference.attention, QKV | {"page_table": ints([1, 0], [0, 0]), "kv_lens": ints(5, 2), "q_starts": ints(0, 2)}),
    *((reference.activation, {"x": floats(2, 6), "kind": kind}) for kind in KINDS),
    (reference.rms_norm, {"x": floats(2, 6), "weight": floats(6), "gate": floats(2, 6), "residual": floats(2, 6)}),
    (reference.softmax, {"x": floats(2, 6), "temperature": 0.7}),
    (reference.log_softmax, {"x": floats(2, 6), "index": ints(5, 0)}),
    (reference.top_k, {"x": floats(2, 6), "k": 3}),
    (reference.distribution, {"logits": floats(2, 9), "top_k": 6, "top_p": 0.9, "min_p": 0.2}),
    (reference.gdn_decode, gdn_inputs((5,), "cpu", slots=5, dims=(3, 2)) | RAW_GATES | POOL),
    (reference.causal_conv1d, conv_inputs((5,), "cpu", slots=5, channels=2) | POOL),
    *((reference.scan, {"x": floats(2, 9), "op": op, "offsets": ints(0, 2, 2, 7)}) for op in ("sum", "logsumexp")),
]
every_call = pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[call[0].__name__ for call in CALLS])


@every_call
@pytest.mark.filterwarnings("ignore:divide by zero")  # NumPy warns of the LSE of a row that sees no key
def test_numpy_and_pytorch_agree(device, function, arguments):
    on_numpy = _convert(function(**_convert(arguments, _to_array)), lambda x: torch.tensor(x.copy(), device=device))
    torch.testing.assert_close(function(**{key: moved(x, device) for key, x in arguments.items()}), on_numpy)


@every_call
def test_autograd_agrees_with_finite_differences(function, arguments):
    names = [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    inputs = [arguments[key].double().clone().requires_grad_() for key in names]
    assert torch.autograd.gradcheck(lambda *x: function(**arguments | dict(zip(names, x, strict=True))), inputs)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_quantize_and_values_on_numpy_and_on_the_device(device, format, axis):
    x = normal((130, 162), "cpu", 0).to(BF16)
    expected, on_numpy = sb.quantize(x, format, axis=axis), reference.quantize(_to_array(x), format, axis=axis)
    assert_same_result(reference.quantize(x.to(device), format, axis=axis), expected)
    assert_same_bits(dequantized(moved(expected, device)), expected.dequantize())
    assert on_numpy.data.tobytes() == bits(expected.data).numpy().tobytes()
    assert_same_bits(torch.tensor(reference.values(on_numpy)), reference.values(expected))


@pytest.mark.parametrize("format", FORMATS)
def test_grouped_gemm_is_the_operator_with_a_scale_for_each_expert(format):
    a, b = floats(9, 160).to(BF16), sb.quantize(floats(3, 8, 160).float(), format)
    if field := {"fp8_tensor": "scale", "nvfp4": "global_scale"}.get(format):
        b = replace(b, **{field: getattr(b, field) * torch.tensor([1.0, 2.0, 3.0])})
    call = {"offsets": ints(1, 4, 4, 8), "bias": floats(3, 8).float(), "residual": floats(8).float()}
    out = sb.grouped_gemm(a, b, **call, out_dtype="float32")
    torch.testing.assert_close(out.double(), reference.grouped_gemm(a, b, **call), rtol=1e-4, atol=1e-4)
