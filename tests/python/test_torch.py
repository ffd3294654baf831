"""What a PyTorch tensor can mean beyond its memory."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import samebits as sb
from support import BF16, assert_same_bits, random_operand, run_python


@pytest.fixture
def x(device):
    return random_operand((16, 16), BF16, device, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_without_gradients(x, mode):
    with mode():
        out = sb.gemm(torch.nn.Parameter(x), torch.nn.Parameter(x), bias=torch.nn.Parameter(x[0]))
    assert type(out) is torch.Tensor
    assert_same_bits(out, sb.gemm(x, x, bias=x[0]))


@pytest.mark.parametrize("argument", ["a", "b", "bias", "out"])
def test_a_call_that_needs_gradients_is_refused(x, argument):
    arguments = {"a": x, "b": x, "bias": x[0], "out": torch.empty_like(x)}
    with pytest.raises(ValueError, match=rf"{argument} requires grad.*torch\.no_grad\(\)"):
        sb.gemm(**arguments | {argument: torch.nn.Parameter(arguments[argument])})


def test_a_transform_is_refused(x):
    with pytest.raises(ValueError, match=r"rms_norm can't run under a transform of torch\.func"):
        torch.func.grad(lambda x: sb.rms_norm(x).sum())(x)


@pytest.mark.parametrize("gemm", [sb.gemm, lambda a, b: torch.ops.samebits.gemm(a, b)[0]], ids=["function", "operator"])
def test_a_forward_mode_tangent_is_refused(x, gemm):
    import samebits.torch_ops  # noqa: F401

    with forward_ad.dual_level(), torch.no_grad():
        assert_same_bits(gemm(x, x), sb.gemm(x, x))
        with pytest.raises(ValueError, match="b has a forward-mode tangent"):
            gemm(x, forward_ad.make_dual(x, x))
    with pytest.raises((ValueError, RuntimeError)):
        torch.func.jvp(lambda b: gemm(x, b), (x,), (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace", [getattr(torch.jit, "trace", None), lambda function, x: make_fx(function)(x)], ids=["jit", "make_fx"]
)
def test_a_tracer_that_would_record_a_constant_is_refused(x, trace):
    if trace is None:
        pytest.skip("this PyTorch has no torch.jit.trace")
    with pytest.raises(ValueError, match=r"can't record this call; use torch\.compile"):
        trace(lambda a: sb.gemm(a, a), x)


def test_autograd_notices_a_write_to_out(x):
    saved = torch.ones_like(x)
    loss = (torch.nn.Parameter(x) * saved).sum()
    sb.gemm(x, x, out=saved[:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor(x):
    with torch.inference_mode():
        assert_same_bits(sb.gemm(x, x, out=torch.empty_like(x)), sb.gemm(x, x))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "disguise",
    [
        pytest.param(torch._neg_view, id="negated"),
        pytest.param(lambda x: x.to(torch.complex64).conj(), id="conjugated"),
        pytest.param(lambda x: x.to_sparse(), id="coo"),
        pytest.param(lambda x: x.to_sparse_csr(), id="csr"),
        pytest.param(lambda x: x.to("meta"), id="meta"),
        pytest.param(lambda x: x.to("meta")[1:], id="meta_slice"),
        pytest.param(lambda x: FakeTensorMode().from_tensor(x), id="fake"),
        pytest.param(lambda x: FakeTensorMode().from_tensor(x[1:]), id="fake_slice"),
        pytest.param(lambda x: torch.nested.nested_tensor([x, x]), id="nested"),
        pytest.param(lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype)[1:], id="zero_slice"),
        pytest.param(lambda x: (view := x.clone()[1:], view.untyped_storage().resize_(0))[0], id="freed"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(disguise):
    x = random_operand((16, 16), BF16, "cpu", 1)
    with pytest.raises((ValueError, TypeError), match=r"^b "):
        sb.gemm(x, disguise(x))


def test_vmap_is_refused():
    x = random_operand((2, 16, 16), BF16, "cpu", 1)
    with pytest.raises(ValueError, match="a can't be read"):
        torch.vmap(sb.gemm)(x, x)


def test_a_result_is_an_ordinary_tensor_on_the_operands_device(x):
    with torch.device("meta"):
        out = sb.gemm(x, x)
    assert (out.device, out.is_contiguous(), out.untyped_storage().resizable()) == (x.device, True, True)


def test_a_result_is_allocated_without_the_dispatcher(x):
    """If this fails, PyTorch has moved a private function that binding/torch.cpp looks for, and calls are slower."""

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function is not torch.empty_strided
            return function(*args, **kwargs or {})

    with Watcher():
        sb.gemm(x, x)


def test_a_result_is_an_inference_tensor_only_in_that_mode(x):
    with torch.inference_mode():
        assert sb.gemm(x, x).is_inference()
    assert not sb.gemm(x, x).is_inference()


def test_the_private_functions_may_be_missing():
    script = """
import torch, samebits as sb
hidden = torch._C._increment_version
del torch._C._dynamo.guards._empty_strided_cpu, torch._C._increment_version
x = torch.ones(2, 8, dtype=torch.bfloat16)
with torch.device("meta"):
    out = sb.gemm(x, x)
torch._C._increment_version = hidden  # the public function calls it
print(sb.gemm(x, x, out=out).sum().item(), out._version)
"""
    assert run_python(script) == "32.0 1"


def test_a_call_keeps_no_tensor_alive(device):
    x = random_operand((1, 4, 2, 64), BF16, device, 1)
    results = sb.attention(x, x, x, return_lse=True, return_amax=True)
    with pytest.raises(ValueError, match="sinks"):
        sb.attention(x, x, x, sinks=x)
    references = [weakref.ref(tensor) for tensor in (x, *results)]
    del x, results
    assert [reference() for reference in references] == [None] * 4


def test_threads(device):
    def work(seed):
        q = random_operand((1, 40 + seed, 2, 128), BF16, device, seed)
        fp8 = sb.quantize(sb.attention(q, q, q, causal=True).flatten(0, 2), "fp8_tensor")
        return sb.gemm(fp8, fp8)

    with ThreadPoolExecutor(8) as pool:
        together = tuple(pool.map(work, range(32)))
    assert_same_bits(together, tuple(map(work, range(32))))
