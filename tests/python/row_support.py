"""What the tests of the row operators and of sampling share."""

import pytest
import torch

import samebits as sb
from samebits import reference
from support import assert_same_bits, moved, name


def cases(names, table):
    """Parametrizes `device` and `names`. Cases that end in "sanitize" run under the sanitizer too."""
    params = []
    for case in table:
        values = case[: len(names.split(","))]
        marks = [pytest.mark.gpu] + [pytest.mark.sanitize] * (case[len(values) :] == ("sanitize",))
        params.append(pytest.param("cpu", *values, id=name(("cpu", *values))))
        params.append(pytest.param("cuda", *values, id=name(("cuda", *values)), marks=marks))
    return pytest.mark.parametrize(f"device,{names}", params)


def replayed(operator, *args, **options):
    """The operator's result. On a GPU, it must have the bits that the CPU returns."""
    __tracebackhide__ = True
    result = operator(*args, **options)
    if args[0].is_cuda:
        on_cpu = operator(*(moved(x, "cpu") for x in args), **{key: moved(x, "cpu") for key, x in options.items()})
        assert_same_bits(present(result), present(on_cpu), f"{operator.__name__} against the CPU")
    return result


def rows_of(result, index):
    return result[index] if isinstance(result, torch.Tensor) else tuple(part[index] for part in result)


def present(result):
    return tuple(part for part in result if part is not None) if isinstance(result, tuple) else (result,)


def gradients(function, grads, wanted, **arguments):
    """Autograd's gradients of the `wanted` arguments. A result whose gradient is `None` goes unused."""
    leaves = {key: arguments[key].detach().requires_grad_() for key in wanted}
    pairs = zip(present(function(**arguments | leaves)), grads, strict=True)
    results, grads = zip(*((result, grad.to(result.dtype)) for result, grad in pairs if grad is not None), strict=True)
    return torch.autograd.grad(results, tuple(leaves.values()), grads)


def exact_gradients(operator, grads, wanted, **arguments):
    """The same from the FP64 reference."""
    wide = {key: arguments[key].double() for key in wanted}
    return gradients(getattr(reference, operator), grads, wanted, **arguments | wide)


def assert_same_on_few_sms(operator, *args, **options):
    __tracebackhide__ = True
    expected = present(operator(*args, **options))
    for sms in (1, 7):
        assert_same_bits(present(operator(*args, **options, tuning=sb.Tuning(max_sms=sms))), expected, f"{sms} SMs")


def assert_compiles(function, grads, wanted, **arguments):
    """Under `torch.compile` the gradients have the eager bits."""
    __tracebackhide__ = True
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same_bits(*(gradients(each, grads, wanted, **arguments) for each in (compiled, function)))
    torch.compiler.reset()
