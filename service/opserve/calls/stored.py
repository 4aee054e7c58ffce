"""What a call uses of the stored ops."""

from opserve.calls.call import Call
from opserve.problems import invalid
from opserve.worker.jobs import Uses
from opserve_client.wire.message import Ref, label
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import unknown_name


def stored_names(call: Call) -> set[str]:
    """The names of the stored ops that a call uses, so that a repeat of it can pin them too."""
    if not call.snapshot.versions:
        return set()
    named = {tensor.op for tensor in call.tensors.values() if isinstance(tensor, Ref) and tensor.op}
    named.update(node.op for node in call.graph.nodes)
    return {version.op.name for version in call.snapshot.versions_of(named)}


def uses_of(call: Call) -> tuple[Uses, dict[str, Spec]]:
    """The stored ops that a call uses, and the dtype and shape of each input that is a weight."""
    snapshot, weights, specs = call.snapshot, {}, {}
    for value, tensor in call.tensors.items():
        if isinstance(tensor, Ref) and tensor.op is not None:
            name = snapshot.plain_name(tensor.op)
            if name not in snapshot.ops:
                raise invalid(f"{label(value)}: {unknown_name('op', name, snapshot.ops)}")
            version, known = snapshot.version_of(name), snapshot.ops[name].weights
            if version is None or tensor.name not in known:
                raise invalid(
                    f"{label(value)}: {name}: {unknown_name('weight', tensor.name, known)}"
                )
            weights[value], specs[value] = (str(version.folder), tensor.name), known[tensor.name]
    if not snapshot.versions:
        return Uses([], {}), {}
    versions = snapshot.versions_of(dict.fromkeys(node.op for node in call.graph.nodes))
    return Uses([str(version.folder) for version in versions], weights), specs
