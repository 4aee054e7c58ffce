import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def locked_server():
    with Server(env={"OPSERVE_API_KEYS": "sesame"}) as started:
        yield started
