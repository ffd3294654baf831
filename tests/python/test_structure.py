"""The rules that keep the layers apart, and the declarations that are written by hand."""

import ast
import graphlib
import pickle
import re
import subprocess
from pathlib import Path

import torch

import samebits as sb
from samebits import _core
from samebits.ops.registry import OPERATORS

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python" / "samebits"


def test_no_modules_import_each_other():
    """Imports inside functions count too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names if alias.name != "_core"):
                    yield name if name in paths else node.module

    graph = {name: set(imported(path)) & paths.keys() for name, path in paths.items()}
    assert "samebits.torch_ops.library" in graph["samebits.ops.routing"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a cycle


def test_the_binding_includes_no_private_header():
    sources = [*(ROOT / "python" / "binding").iterdir(), *ROOT.glob("src/ops/*/binding.cpp")]
    assert {name for path in sources for name in re.findall(r'#include "(\w+)/', path.read_text())} == {
        "binding",
        "samebits",
    }


def arity(function):
    ((signature, *_),) = function.__nb_signature__
    return len(re.findall(r"\barg\d*:", signature))


def test_the_extension_takes_each_operators_arguments():
    bound = {name: function for name, function in vars(_core.operators).items() if not name.startswith("__")}
    codes = {name: operator.function.__code__ for name, operator in OPERATORS.items()}
    assert {name: arity(function) for name, function in bound.items()} == {
        name: code.co_argcount + code.co_kwonlyargcount for name, code in codes.items()
    }


def test_the_stub_matches_the_extension():
    nodes = ast.parse((PACKAGE / "_core.pyi").read_text()).body
    functions = {node.name: len(node.args.posonlyargs) for node in nodes if isinstance(node, ast.FunctionDef)}
    others = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    others |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and node.value is None}
    assert {name for name in vars(_core) if not name.startswith("__")} == functions.keys() | others
    assert {name: arity(getattr(_core, name)) for name in functions} == functions


def test_our_dlpack_structures_are_those_of_its_own_header():
    includes = f"-I{Path(torch.__file__).parent / 'include'}", f"-I{ROOT / 'python'}"
    source = Path(__file__).with_name("dlpack_layout.cpp")
    done = subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *includes, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_objects_that_the_first_release_pickled_still_load():
    quantized, *options = pickle.loads((ROOT / "tests/data/objects_0.1.0.pickle").read_bytes())
    assert quantized.dequantize(out_dtype="float32").tolist() == [[1, 2, 3, 4]]
    assert options == [sb.Activation("swiglu", limit=7.0), sb.Tuning(max_sms=2)]
