"""Store a tuned text model as a Hugging Face folder like its base's, or as a PEFT adapter."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opserve_client import _checkpoints
from opserve_client._clients import Client
from opserve_client._errors import InvalidRequestError, invalid
from opserve_client._training.weights import Weights, factor_names, is_factor
from opserve_client._workspaces import Workspace
from opserve_client.wire.message import Array, quote

_METADATA = {"format": "pt"}  # older releases of transformers load nothing without it
_HEAD = "lm_head.weight"  # which some tied checkpoints hold as a copy of the embeddings


def base_of_adapter(description: Mapping[str, Any]) -> str | None:
    """None for a text model that is no adapter."""
    if description["uses"]:
        return str(description["uses"][0])
    if any(map(is_factor, description["weights"])):
        raise invalid(
            f"{description['name']}: this adapter's base is not shared with your team, so no "
            "tuned version of it can be stored; ask its team to share the base"
        )
    return None


def text_base(weights: Weights) -> str:
    """The text model that a run tunes, if it tunes nothing else."""
    survey, owners = weights.survey, {each.op for each in weights.tuned.values()}
    for op in survey.called:
        is_only = {each.op for each in survey.floats_in(op).values()} == owners
        if is_only and survey.describe(op).get("text"):
            return op
    others = [name for name, each in weights.tuned.items() if not each.is_text]
    raise invalid(
        "model: expected a function that builds the op's graph, since the run trains other weights "
        f"than one text model's, {quote(others or list(weights.tuned))}"
    )


def publish_adapter(
    ops: Client, workspace: Workspace, weights: Weights, name: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    base, keys = text_base(weights), {}
    for weight, each in weights.tuned.items():
        for stored, part in zip(factor_names(weight), "AB", strict=True):
            keys[stored] = f"base_model.model.{each.layer}.lora_{part}.weight"
    description = weights.survey.describe(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if description["text"]["kind"] == "language model" else None,
        "base_model_name_or_path": description["name"],
        "r": weights.lora_rank,
        "lora_alpha": weights.lora_alpha,
        "target_modules": [each.layer for each in weights.tuned.values()],
    }
    with tempfile.TemporaryDirectory() as folder:
        tensors = {keys[stored]: array for stored, array in workspace.fetch(keys).items()}
        _checkpoints.save(Path(folder, "adapter_model.safetensors"), tensors, _METADATA)
        _write_json(Path(folder, "adapter_config.json"), config)
        return ops.put(name, Path(folder), base=base, **options)


def publish_folder(
    ops: Client,
    weights: Weights,
    fetch: Callable[[], Mapping[str, Array]],
    name: str,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """`fetch` gives the tuned weights, by the trainer's names for them."""
    base, values = text_base(weights), fetch()
    description, floats = weights.survey.describe(base), weights.survey.floats_in(base)
    tuned = {port: values[each.name] for port, each in floats.items() if each.name in values}
    if beneath := base_of_adapter(description):  # the result is an adapter too
        options = {**options, "base": beneath}
    elif _is_new(ops, name):
        own = {
            "truncate": description["text"]["truncate"],
            "precision": description["precision"],
        }
        options = {**options, **own}
    with tempfile.TemporaryDirectory() as scratch:
        folder = ops.get(base, Path(scratch, "model"))
        for module in {file.parent for file in folder.rglob("*.safetensors")}:
            _rewrite(module, tuned, description["weights"])
        return ops.put(name, folder, **options)


def _is_new(ops: Client, name: str) -> bool:
    try:
        ops.describe(name)
    except InvalidRequestError:
        return True
    return False


def _rewrite(module: Path, tuned: Mapping[str, Array], used: Mapping[str, Any]) -> None:
    """Put the tuned weights in one folder's files, and make its index and config agree."""
    sizes: dict[str, int] = {}
    for file in list(module.glob("*.safetensors")):
        sizes |= _replace_in(file, tuned, used)
    if (file := module / "model.safetensors.index.json").exists():
        index = _read_json(file)
        about = {**(index.get("metadata") or {}), "total_size": sum(sizes.values())}
        _write_json(file, index | {"metadata": about})
    if (file := module / "config.json").exists():
        config = _read_json(file)
        # transformers would round the tuned weights to the dtype that is named here.
        config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
        if _HEAD in sizes:  # it may now differ from the embeddings, so nothing may tie them
            config["tie_word_embeddings"] = False
        _write_json(file, config)


def _replace_in(file: Path, tuned: Mapping[str, Array], used: Mapping[str, Any]) -> dict[str, int]:
    """Returns each tensor's size. The weights of a sentence-transformers module have its folder's
    name before their own."""
    checkpoint, tensors = _checkpoints.Checkpoint(file), {}
    for own in checkpoint.names:
        name = in_module if (in_module := f"{file.parent.name}.{own}") in used else own
        tensors[own] = tuned[name] if name in tuned else checkpoint.read(own)
    _checkpoints.save(file, tensors, checkpoint.metadata | _METADATA)
    return {name: array.nbytes for name, array in tensors.items()}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())  # which takes a byte-order mark, and Infinity


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
