"""Nested state in one safetensors file, with a checksum. Nothing is pickled."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from burgers_rl.base import plugins
from burgers_rl.base.errors import NonFiniteError, UserError

FORMAT = 2
MAX_HEADER_TREE = 2**25  # characters; escaping can double them, and a header is limited to 100 MB


class DamagedError(UserError):
    """A checkpoint that is not what was written."""


def _flatten(node: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON with one-key objects as tags. Tensors move to `tensors`."""
    if isinstance(node, Tensor | np.ndarray):
        tensor = node.detach().cpu() if isinstance(node, Tensor) else torch.from_numpy(node.copy())
        if tensor.is_floating_point() and tensor.sum().isnan() and tensor.isnan().any():
            raise NonFiniteError(f"{path} turned non-finite")
        name = f"{path}#{len(tensors)}" if path in tensors else path  # keys 0 and "0" would clash
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return {"tensor" if isinstance(node, Tensor) else "array": name}
    if isinstance(node, Mapping):  # as pairs, because optimisers use integer keys
        return {"dict": [[k, _flatten(v, f"{path}/{k}", tensors)] for k, v in node.items()]}
    if isinstance(node, list | tuple):
        items = [_flatten(item, f"{path}/{k}", tensors) for k, item in enumerate(node)]
        return items if isinstance(node, list) else {"tuple": items}
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, str | int | float):
        return node
    raise UserError(f"{path} is a {type(node).__name__}, which a checkpoint cannot hold")


def _rebuild(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"json": name}:
            return _rebuild(json.loads(tensors[name].numpy().tobytes()), tensors)
        case {"dict": pairs}:
            return {key: _rebuild(value, tensors) for key, value in pairs}
        case {"tuple": items}:
            return tuple(_rebuild(items, tensors))
        case list():
            return [_rebuild(item, tensors) for item in node]
    return node


def _checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(tree.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return str(total)


def dumps(state: Mapping[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_flatten(state, "state", tensors))
    if len(tree) > MAX_HEADER_TREE:
        tensors["tree"] = torch.frombuffer(bytearray(tree, "ascii"), dtype=torch.uint8)
        tree = json.dumps({"json": "tree"})
    metadata = {"format": str(FORMAT), "tree": tree, "crc32": _checksum(tree, tensors)}
    return safetensors.torch.save(tensors, metadata)


def _foreign(content: bytes) -> str | None:
    """What another tool's intact file is, and what to do with it."""
    with suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        if "_stable_baselines3_version" in names:
            return (
                "a stable-baselines3 model, and loading one runs code from it. If you trust it, "
                "load it in Python and pass the model to evaluate(); see docs/environments.md"
            )
        if any(name.endswith(".npy") for name in names):
            return "a file of arrays; cases go after --data"
        return "a zip archive, such as torch writes; load it in Python and pass a function"
    with suppress(safetensors.SafetensorError, ValueError):
        safetensors.deserialize(content)
        if not _metadata(content).keys() & {"tree", "crc32"}:
            return "another program's weights; load them in Python and pass a function"
    return None


def _metadata(content: bytes) -> dict[str, str]:
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    return dict(json.loads(header).get("__metadata__") or {})


def load(path: Path) -> dict[str, Any]:
    content = path.read_bytes()  # one read, so a save that happens meanwhile cannot tear it
    try:
        tensors = safetensors.torch.load(content)
        metadata = _metadata(content)
        version, tree = int(metadata["format"]), metadata["tree"]
        intact = metadata["crc32"] == _checksum(tree, tensors)
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        if kind := _foreign(content):
            raise DamagedError(f"{path} is no checkpoint of ours but {kind}") from error
        raise DamagedError(f"{path} is damaged or is no checkpoint ({error})") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}; upgrade burgers-rl to read it")
    if not intact:
        raise DamagedError(f"{path} is damaged (its checksum does not match)")
    return plugins.stored(_rebuild(json.loads(tree), tensors))
