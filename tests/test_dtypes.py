"""Each package lists the dtypes once."""

from opserve.dtypes import V2_NAMES
from opserve_client.wire import message
from opserve_kernels import dtypes


def test_the_packages_have_the_same_dtypes():
    assert message.DTYPES == dtypes.NUMPY_DTYPES
    assert message.SHORT_NAMES == dtypes.SHORT_NAMES
    assert V2_NAMES.keys() == dtypes.DTYPES.keys()
