import threading

import pytest

from opserve_kernels.backends.team import Team


def test_helpers_work_beside_the_caller():
    together = threading.Barrier(3, timeout=30)
    names = set()

    def work():
        together.wait()
        names.add(threading.current_thread().name)

    Team().run(3, work)
    assert len(names) == 3


def test_a_helpers_error_reaches_the_caller():
    together = threading.Barrier(2, timeout=30)

    def work():
        together.wait()
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    with pytest.raises(MemoryError):
        Team().run(2, work)
