"""The README's examples run as they are written."""

import re
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).resolve().parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_readme_has_examples_that_assert_something():
    assert ["assert" in example for example in examples("README.md")] == [True, True]


@pytest.mark.parametrize("index", range(len(examples("README.md"))))
def test_an_example_of_the_readme_runs(index):
    run_python(examples("README.md")[index])
