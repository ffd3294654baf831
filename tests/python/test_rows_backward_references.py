"""The closed-form references of the memory-bound backward passes, and the benchmark's rows that use them."""

from dataclasses import replace

import pytest
import torch

from row_support import exact_gradients, present
from samebits import reference
from samebits.bench.contest import Contest
from samebits.bench.workloads import GROUPS
from support import indices, normal
from test_activation_backward import KINDS
from test_rope_backward import INPUTS, ROTARIES


def new(*shape, seed=0):
    return 3 * normal(shape, "cpu", seed).double()


X, GRAD = new(4, 2, 64), new(4, 2, 64, seed=1)
IDS = indices([[3, 0], [3, 1], [1, 5], [3, 2]], "cpu").long()
NORM = {"weight_offset": 1.0, "eps": 0.1}
HEADS = {"q": X, "k": X[:, :1] + 1, "q_weight": new(64), "k_weight": new(64, seed=2), "positions": IDS[:, 0]}


@pytest.mark.parametrize(
    ("operator", "grads", "wanted", "arguments"),
    [
        *(
            ("activation", [GRAD[..., : reference.activation(X, kind).shape[-1]]], ["x"], {"x": X, "kind": kind})
            for kind in KINDS.values()
        ),
        ("rms_norm", [GRAD], ["x", "weight", "gate"], {"x": X, "weight": new(64), "gate": X.flip(0)} | NORM),
        ("softmax", [GRAD], ["x"], {"x": X, "temperature": 0.7}),
        ("log_softmax", [GRAD], ["x"], {"x": X, "temperature": 0.7}),
        ("log_softmax", [GRAD[..., 0]], ["x"], {"x": X, "index": IDS}),
        ("rope", [GRAD, GRAD[:, 1:]], INPUTS, HEADS | NORM | {"rotary": ROTARIES["partial"]}),
        ("embedding", [GRAD], ["weight"], {"ids": IDS, "weight": new(7, 64), "padding_idx": 1}),
    ],
)
def test_a_closed_form_is_autograds_gradient(operator, grads, wanted, arguments):
    expected = exact_gradients(operator, grads, wanted, **arguments)
    if operator == "embedding":
        arguments = {"ids": IDS, "num_embeddings": 7, "padding_idx": 1}
    torch.testing.assert_close(present(getattr(reference, f"{operator}_backward")(*grads, **arguments)), expected)


@pytest.mark.parametrize("row", GROUPS["rows-backward"].rows, ids=lambda row: row.name)
def test_a_row_of_the_benchmark_agrees_with_its_reference(row):
    smaller = {"vocabulary": 40, "padding": min(row.padding, 5)} if hasattr(row, "padding") else {}
    race = Contest(replace(row, rows=8, length=128, **smaller), "cpu")
    assert race.error(race.ours()) < row.tolerance
