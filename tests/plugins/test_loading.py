"""Plug-in files, sound and broken, through the command line."""

import re
from pathlib import Path

import pytest

from tests.plugins.references import EXAMPLE, FORMULAS
from tests.support import samples
from tests.support.server import ROOT

HEADER = "import math, numpy as np\nfrom opserve_kernels.extend import *\n@elementwise\n"


def write(text, name="mine.py"):
    """The decorator is on line 3, and `text` starts on line 4."""
    Path(name).write_text(HEADER + text)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("def f(x):\n  return x +", 5, "SyntaxError"),
        ("def f(x): return x\n1 / 0", 5, "ZeroDivisionError"),
        ("def f(x): return x\nraise SystemExit", 5, "SystemExit"),
        ("def f(x): return x\nimport absent", 5, "No module named 'absent'"),
        ("def f(x): return g(x)\ndef g(x):\n  return x * k", 6, "NameError"),
        ("def f(x):\n  if x > 0:\n    return x", 5, "use where()"),
        ("def f(x):\n  return max(x, 0)", 5, "maximum()"),
        ("def f(x):\n  return math.exp(x)", 5, "functions of opserve_kernels.extend"),
        ("def f(x):\n  return np.exp(x)", 5, "functions of opserve_kernels.extend"),
        ("def f(x):\n  return x * np.ones(2)", 5, "expected a value or a real number"),
        ("def f(x):\n  return x + '1'", 5, "expected a value or a real number, got '1'"),
        ("def f(x): return x, x", 3, "got a tuple"),
        ("def f(x): x + 1", 3, "got None"),
        ("def f(x): return 2", 3, "got a constant"),
        ("def f(x, *, a): return exp(a)", 3, "got a constant"),
        ("def gelu(x): return x", 3, "taken by a built-in op"),
        ("def f(x): return x\n@elementwise\ndef f(x): return -x", 5, "op at mine.py, line 3"),
        ("def mul_grad(x): return x", 3, "kept for derived gradients"),
        ("def _f(x): return x", 3, "starting with a letter"),
        ("def é(x): return x", 3, "ASCII"),
        ("def f(x, *, timeout=1): return x", 3, "timeout: requests have a field"),
        ("def f(x, *, outputs): return x", 3, "outputs: requests have a field"),
        ("def f(x, *, priority): return x", 3, "priority: requests have a field"),
        ("def f(x, *, copy): return x", 3, "reserved"),
        ("def f(x, *, n: int = 1): return x", 3, "every attribute is a float"),
        ("def f(x, *, a=math.inf): return x", 3, "expected a finite number"),
        ("def f(x, a=1.0): return x", 3, "put * first"),
        ("def f(x, out_grad): return x", 3, "kept for the results"),
        ("def f(*xs): return xs[0]", 3, "a name for each input"),
        ("def f(): return 1", 3, "expected 1 to 8 inputs"),
        ("class F: pass", 3, "above a function"),
        ("def f(x):\n  while True: x = x + 1", 5, "too large"),
        ("def f(x):\n  for _ in range(500): x = sin(x)\n  return x", 3, "too large"),
        ("def f(x): return f(x)", 4, "RecursionError"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(opserve, text, line, cause):
    write(text)
    message = opserve.refuses("ops --plugin mine.py")
    assert message.startswith(f"opserve: mine.py, line {line}: ")
    assert cause in message


def test_a_file_must_exist_and_have_an_op(opserve):
    assert "mine.py: cannot read this plug-in: No such" in opserve.refuses("ops --plugin mine.py")
    Path("mine.py").write_text("def f(x): return x")
    assert "mine.py: expected a function with @element" in opserve.refuses("ops --plugin mine.py")


@pytest.mark.slow
def test_a_broken_file_stops_the_service(start_server, tmp_path):
    write("def f(x):\n  return math.exp(x)", tmp_path / "mine.py")
    with pytest.raises(AssertionError, match=r"mine\.py, line 5: math and NumPy"):
        start_server("--plugin", tmp_path / "mine.py")


def test_a_file_from_windows_works_and_may_be_given_twice(opserve):
    Path("mine.py").write_text(HEADER + "def f(x):\n  return 2 * x\n", "utf-8-sig", newline="\r\n")
    assert "[6.0]" in opserve.succeeds("run f x=[3] --plugin mine.py --plugin ./mine.py")


def test_the_manuals_first_sample(opserve):
    sample = samples.blocks((ROOT / "docs/kernels.md").read_text())[0]
    Path("swish.py").write_text(sample.code)
    assert "[2.0]" in opserve.succeeds("run swish x=[4] beta=0 --plugin swish.py")
    assert "beta=1.0" in opserve.succeeds("ops swish --plugin swish.py")
    assert re.search("^swish_grad ", opserve.succeeds("ops --plugin swish.py"), re.MULTILINE)


@pytest.mark.parametrize("backend", ["cuda", "llvm"])
def test_source_follows_the_formula_and_nothing_else(opserve, backend):
    """The CUDA cache's key is this code, so an edited formula cannot find an old kernel."""
    sources = []
    for text in (
        "def f(x, *, a=1): return x * a + 2",
        "def f(__global__, *, double=5):\n  '*/ #error'\n  return __global__ * double + 2",
        "def f(x, *, a=1): return x * a + 3",
    ):
        write(text)
        source = opserve.succeeds(f"source f --backend {backend} --plugin mine.py")
        legend, _, code = source.partition("\n\n")
        assert all(line.startswith(("// ", "; ")) for line in legend.splitlines())
        sources.append(code)
    assert sources[0] == sources[1] != sources[2]


def test_several_files(opserve):
    listing = opserve.succeeds(f"ops --plugin {EXAMPLE} --plugin {FORMULAS}")
    names = set(re.findall(r"^\w+", listing, re.MULTILINE))
    assert {"gelu", "snake_grad", "first", "is_near"} < names
    assert "is_near_grad" not in names
