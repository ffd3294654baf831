"""What the tests of the row operators and of sampling share."""

import pytest
import torch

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
        assert_same_bits(result, on_cpu, f"{operator.__name__} against the CPU")
    return result


def rows_of(result, index):
    return result[index] if isinstance(result, torch.Tensor) else tuple(part[index] for part in result)
