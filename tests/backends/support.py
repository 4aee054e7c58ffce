from opserve_kernels.backends.llvm.backend import LlvmBackend


class StepByStep(LlvmBackend):
    """Runs each product and pass over the whole of its tensors."""

    runs_tiles = False
