import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from tests.support.programs import require
from tests.support.server import ROOT, clean_environment

X = np.array([-1, 0, 2])


@pytest.fixture(params=["", "sesame"], ids=["open", "with a key"])
def run_example(request):
    server = request.getfixturevalue("locked_server" if request.param else "server")
    key = {"OPSERVE_API_KEY": request.param} if request.param else {}

    def run(program, name):
        environment = clean_environment(OPSERVE_URL=server.url, **key)
        command = [program, ROOT / "examples" / name]
        return subprocess.check_output(command, env=environment, text=True)

    return run


def test_curl(run_example):
    def tanh_form(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    require("curl")
    lines = run_example("sh", "curl.sh").splitlines()
    forward, backward = (json.loads(line)["outputs"] for line in lines)
    assert_allclose(forward["out"]["data"], X * special.ndtr(X), rtol=2e-6)
    slope = (tanh_form(X + 1e-6) - tanh_form(X - 1e-6)) / 2e-6
    assert_allclose(backward["x_grad"]["data"], slope, atol=1e-6)


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_node(run_example):
    printed = run_example("node", "fetch.mjs")
    assert_allclose(json.loads(printed), X * special.ndtr(X), rtol=2e-6)


def test_polars(run_example):
    printed = run_example(sys.executable, "polars_table.py")
    scores = re.findall(r"(cat|dog|eel) .*\] .*(\[.*\])", printed)
    assert scores == [("cat", "[1.0, 3.0]"), ("dog", "[0.5, 2.0]"), ("eel", "[3.5, -3.0]")]
