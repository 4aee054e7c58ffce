import pytest

from tests.stored.support import delete_all
from tests.training.support import put_mlp


@pytest.fixture
def space(server, ops):
    """A workspace in the shared server, which has "mlp" now and is left with no stored op."""
    put_mlp(ops)
    with ops.workspace() as workspace:
        yield workspace
    delete_all(server)
