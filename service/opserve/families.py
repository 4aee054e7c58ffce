"""The groups in which /docs, `opserve ops` and the reference list the ops."""

from collections.abc import Collection, Iterable

STORED, PLUGINS = "stored ops", "plug-ins"
FAMILIES = {
    "activations": "gelu relu rrelu silu sigmoid tanh softmax log_softmax",
    "layers": "attention packed_attention conv2d pool2d embedding layer_norm rms_norm dropout",
    "products": "matmul mul add_low_rank",
    "training": "cross_entropy cross_entropy_with_softmax label_smooth one_hot sgd adamw",
    "arithmetic": "add subtract multiply divide pow scale maximum minimum clip",
    "functions": "abs floor sqrt rsqrt exp log sin cos erf",
    "logic": "equal less_than less_equal isfinite logical_and logical_or logical_not where",
    "reductions": "sum mean max min argmax topk",
    "indexing": "slice select gather take_along_axis write_rows",
    "shapes and dtypes": "reshape transpose unsqueeze expand concat cast full_like",
}


def by_family(names: Iterable[str], stored: Collection[str] = ()) -> dict[str, list[str]]:
    """Stored ops come first, and each gradient follows its op. An empty family is left out."""
    left = set(names).difference(stored)
    groups = {STORED: sorted(stored)}
    for family, members in FAMILIES.items():
        pairs = (name for op in members.split() for name in (op, f"{op}_grad"))
        groups[family] = [name for name in pairs if name in left]
        left.difference_update(groups[family])
    groups[PLUGINS] = sorted(left, key=lambda name: (name.removesuffix("_grad"), name))
    return {family: members for family, members in groups.items() if members}
