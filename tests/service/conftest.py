import pytest

from tests.service.space import Space


@pytest.fixture
def space(server):
    made = Space(server)
    made.put(w=[1, 2])
    yield made
    server.http.delete(made.path)
