"""gpu.py and the real CuPy, over the mock driver. That must be in place before CuPy loads, so the
tests themselves, in over_mock_driver.py, run in another process."""

import subprocess
import sys

import pytest

from opserve_kernels import BackendError
from opserve_kernels.backends.cuda.gpu import count_gpus
from tests.support import mock_driver
from tests.support.server import ROOT, clean_environment


@pytest.mark.slow
def test_cupy_makes_the_right_calls_of_the_driver_and_cublas(tmp_path):
    pytest.importorskip("cupy")
    command = [sys.executable, "-m", "pytest", "-q", "tests/cuda/over_mock_driver.py"]
    environment = clean_environment(OPSERVE_CACHE_DIR=str(tmp_path), **mock_driver.environment())
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "skipped" not in ended.stdout


def test_a_missing_cupy_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"CuPy is not installed; install .*`gpu` extra"):
        count_gpus()
