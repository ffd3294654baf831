"""The model of the special-function unit has an H100's bits for every input. fit_approximate.py fits its tables."""

import pytest
import torch

from approximate_support import INSTRUCTIONS, cubin, instruction_and_model


def test_the_comparison_compiles():
    assert cubin("exp2").raw.startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_model_is_the_instruction_on_all_inputs(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the model is Hopper's")
    count = 2**26
    for first in range(0, 2**32, count):
        instruction, model = instruction_and_model(name, first, count).view(torch.int32)
        differing = (instruction != model).nonzero()
        assert len(differing) == 0, f"{len(differing)} inputs from {first + int(differing[0]):#x} on"
