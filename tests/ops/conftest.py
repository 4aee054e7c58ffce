import functools

import pytest

import opserve_kernels
from opserve_client import Client
from tests.support.server import Server


@pytest.fixture(scope="package")
def gpu_server():
    with Server("--device", "cuda") as started:
        yield started


@pytest.fixture(scope="package")
def client_for():
    """Clients are kept, since making one loads the system's certificates."""
    clients = []

    @functools.cache
    def connect(url, wire_format, device):
        clients.append(Client(url, format=wire_format, device=device))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def run(request, client_for):
    """`run(op, inputs, attrs, outputs=)` by one of the routes in routes.py."""
    if request.param in ("llvm", "numpy", "cuda"):
        return functools.partial(opserve_kernels.run, backend=request.param)
    wire_format, _, device = request.param.partition("-")
    url = request.getfixturevalue("gpu_server" if device else "server").url
    client = client_for(url, wire_format, device or "cpu")
    return lambda *call, **options: client.call(*call, **options).outputs
