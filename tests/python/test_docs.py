"""The README's examples, and the first example of each page of the manual, run as they are written."""

import re
from pathlib import Path

import pytest
import torch

from hf_support import make
from samebits import hf
from samebits.nn.families import REGISTERED
from support import run_python

ROOT = Path(__file__).resolve().parents[2]
# The first three don't teach calls. models.md takes long to load its model, as the README's first example does.
# vllm.md needs vLLM, and tests/vllm/test_server.py follows it. test_verify.py runs verify.md on a tiny model.
NOT_RUN = {"architecture.md", "blackwell.md", "performance.md", "models.md", "vllm.md", "verify.md"}


def examples(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


PAGES = [f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")) if path.name not in NOT_RUN]


def test_the_readme_has_examples_that_assert_something():
    assert ["assert" in example for example in examples("README.md")] == [True, True]


@pytest.mark.parametrize("index", range(len(examples("README.md"))))
def test_an_example_of_the_readme_runs(index):
    run_python(examples("README.md")[index])


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_first_example_of_a_page_runs(page):
    """In this process, since importing PyTorch takes longer than any example. It still starts with no names."""
    exec(compile(examples(page)[0], f"<the first example of {page}>", "exec"), {"__name__": "__main__"})


def test_the_manuals_own_family_is_registered_and_runs():
    try:
        exec(examples("docs/nn.md")[1], {})
        assert hf.score(hf.patch(make("gemma")), torch.tensor([[1, 2]]))[0, 1] < 0
    finally:
        REGISTERED.clear()
