"""The ways to reach an op, as parameters of the `run` fixture."""

import pytest


def _on_gpu(route):
    return pytest.param(route, marks=pytest.mark.gpu)


BACKENDS = ["llvm", "numpy", _on_gpu("cuda")]
OVER_HTTP = ["arrow", "json", _on_gpu("arrow-cuda"), _on_gpu("json-cuda")]

on_backends = pytest.mark.parametrize("run", BACKENDS, indirect=True)
over_http = pytest.mark.parametrize("run", OVER_HTTP, indirect=True)
everywhere = pytest.mark.parametrize("run", BACKENDS + OVER_HTTP, indirect=True)
