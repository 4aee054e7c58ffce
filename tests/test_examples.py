import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, clean_environment


def run_example(name, server, folder):
    command = [sys.executable, ROOT / "examples" / name]
    environment = clean_environment(OPSERVE_URL=server.url)
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_training_on_digits(server, tmp_path):
    before = server.metric("opserve_requests_total", route="/graph")
    output = run_example("train_digits.py", server, tmp_path)
    assert float(output.partition("%")[0]) >= 96
    assert server.metric("opserve_requests_total", route="/graph") - before == 600 + 1
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow  # it downloads a model
def test_a_real_feed_forward_block(server, tmp_path):
    output = run_example("ffn_block.py", server, tmp_path)
    assert "backend: llvm" in output
    errors = [float(error) for error in re.findall(r"which is (\S+)", output)]
    assert len(errors) == 4
    assert max(errors) < 1e-5
