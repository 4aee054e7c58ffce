"""The end of a tensor with more than 2³² elements, or more than 2³² Philox blocks.

Only the last pieces are run, and the tensor is a sparse file.
"""

import ctypes

import numpy as np
import pytest

from opserve_kernels.backends.llvm.tiling import PIECE
from opserve_kernels.execute import execute
from tests.graphs.support import backend, checked, node
from tests.ops import philox


@pytest.mark.parametrize("edge", [2**31, 2**32, 2**34, 2**35])
def test_draws_round_each_edge(edge, monkeypatch, tmp_path):
    cpu, size, key = backend("llvm", 1), edge + 4099, {"seed": 2**64 - 3, "offset": 2**32 - 1}
    nodes = [node("expand", "one", "x", shape=[size]), node("dropout", "x", "out mask", **key)]
    inputs = {"one": np.ones(1, np.float32)}
    program, attrs = checked(nodes, inputs, ["mask"])
    mask = np.memmap(tmp_path / "mask", np.uint8, "w+", shape=size)
    (tmp_path / "mask").unlink()
    run_all = cpu.crew.run

    def run_the_end(address, threads):
        run = (ctypes.c_int64 * 3).from_address(address)  # done, has_failed and shares
        run[0] = ctypes.c_int64.from_address(run[2]).value = edge // PIECE - 1
        run_all(address, threads)

    monkeypatch.setattr(cpu.crew, "run", run_the_end)
    execute(cpu.compile(program), attrs, inputs, {"mask": mask})
    expected = philox.uniforms(size - edge + 4096, *key.values(), philox.DROPOUT, first=edge - 4096)
    np.testing.assert_array_equal(mask[edge - 4096 :], np.array(expected) >= 0.5)
