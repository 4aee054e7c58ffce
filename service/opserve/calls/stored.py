"""What a call uses of the stored ops."""

from opserve.calls.call import Call
from opserve.problems import invalid
from opserve.protocol.jobs import Uses
from opserve_client.wire.message import Ref, label
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import unknown_name


def needs_of(call: Call) -> set[str]:
    """The ids of the versions that a call needs, so that a repeat of it can keep them too."""
    if not (snapshot := call.snapshot).versions:
        return set()
    named = {tensor.op for tensor in call.tensors.values() if isinstance(tensor, Ref) and tensor.op}
    nodes = {node.op for node in call.graph.nodes}
    return snapshot.needs([*snapshot.used_by(named), *snapshot.keys_of(nodes)])


def uses_of(call: Call) -> tuple[Uses, dict[str, Spec]]:
    """The stored ops that a call uses, and the dtype and shape of each input that is a weight."""
    snapshot, weights, specs = call.snapshot, {}, {}
    for value, tensor in call.tensors.items():
        if isinstance(tensor, Ref) and tensor.op is not None:
            name = snapshot.resolve(tensor.op)
            if name not in snapshot.ops:
                raise invalid(f"{label(value)}: {unknown_name('op', name, snapshot.ops)}")
            key, known = snapshot.key_of(name), snapshot.ops[name].stored.weights
            slot = snapshot.ops[name].stored.interior.slots.get(tensor.name)
            if slot and slot.stored:  # it may be a nested op's, or a copy of another
                weights[value], specs[value] = (slot.home, slot.stored), slot.spec
                continue
            if key is None or tensor.name not in known:
                raise invalid(
                    f"{label(value)}: {name}: {unknown_name('weight', tensor.name, known)}"
                )
            weights[value] = str(snapshot.versions[key].folder), tensor.name
            specs[value] = known[tensor.name]
    if not snapshot.versions:
        return Uses({}, {}), {}
    folders: dict[str, list[str]] = {}
    for key in snapshot.keys_of(dict.fromkeys(node.op for node in call.graph.nodes)):
        folders.setdefault(str(snapshot.versions[key].folder), []).append(key)
    return Uses(folders, weights), specs
