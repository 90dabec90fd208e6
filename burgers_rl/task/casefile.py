"""Reading arrays of cases as people save them. docs/formats.md describes the format."""

import difflib
import json
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import plain
from burgers_rl.physics import step
from burgers_rl.task.task import FORMAT_1_DEFAULTS, MAX_VALUES, Task

FORMAT = 2
ARRAYS = ("initial", "goal", "force", "best_cost", "viscosity", "identity")
PER_CASE = ARRAYS[3:]
LIST_KEYS = ("cells", "sensors", "hidden_cells", "unforced_cells")  # task keys that take a list
FRAME = "burgers_velocity_{:06d}.npz"


def tidy(given: Mapping[str, Any], task: Task) -> dict[str, np.ndarray]:
    """Finite float32 arrays in the task's shapes, from any float type, with or without a
    trailing channel axis in 1D, and with or without the case axis for a single case."""
    shape = task.field_shape
    arrays: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        array = np.asarray(value)
        if array.dtype.kind not in "fiu":
            raise UserError(f"'{name}' must hold real numbers, not {array.dtype}")
        if name == "identity" and (array.dtype.kind == "f" or (array.astype(np.int64) < 0).any()):
            raise UserError("'identity' must hold integers from 0 to 2**63 - 1")
        if array.ndim > 1 and array.shape[-1] == 1:
            array = array[..., 0]
        with np.errstate(over="ignore"):
            arrays[name] = np.ascontiguousarray(
                array, np.int64 if name == "identity" else np.float32
            )
    initial = arrays["initial"]
    if initial.shape[-len(shape) :] != shape or initial.ndim > len(shape) + 1:
        raise UserError(
            f"'initial' has shape {np.shape(given['initial'])}, but the task's resolution needs "
            f"{('cases', *shape)}; give the data's own with --set cells=N".replace("'cases'", "n")
        )
    count = 1 if initial.shape == shape else len(initial)
    for name, array in arrays.items():
        allowed: list[tuple[int, ...]] = [(count,)] if name in PER_CASE else [(count, *shape)]
        if name == "force":
            allowed.append((count, task.step_count, *shape))
        if name == "viscosity" and array.size == 1:
            array = arrays[name] = np.full(count, array.item(), np.float32)
        if array.shape not in allowed and (1, *array.shape) in allowed:
            array = arrays[name] = array[None]
        if array.shape not in allowed:
            raise UserError(
                f"'{name}' has shape {array.shape}; expected {' or '.join(map(str, allowed))}"
            )
        if not np.isfinite(array).all():
            case = np.argwhere(~np.isfinite(array))[0, 0]
            raise UserError(f"'{name}' holds a NaN or an infinity in case {case}")
    if "best_cost" in arrays and (arrays["best_cost"] < 0).any() and not task.running_cost:
        raise UserError("'best_cost' is negative; a cost is minus the return")
    if "viscosity" in arrays:
        if not isinstance(task.viscosity, tuple):
            raise UserError("a viscosity per case needs a task whose viscosity is [low, high]")
        low, high = np.array(task.viscosity, np.float32)
        if ((arrays["viscosity"] < low) | (arrays["viscosity"] > high)).any():
            raise UserError(f"'viscosity' leaves the task's range, {list(task.viscosity)}")
    return arrays


def read(path: PathLike, task: Task | None) -> tuple[dict[str, Any], Task | None]:
    """The arrays at `path`, and the task that made them if that is known. `task` is in use."""
    if Path(path).is_dir():
        task = scene_task(task or Task())
        return _read_scenes(Path(path), task), task
    with _archive(path, *ARRAYS, "task") as archive:
        if missing := [name for name in ARRAYS[:2] if name not in archive]:
            raise UserError(f"{path} has no '{missing[0]}' array; it holds {archive.files}")
        recorded = _recorded(archive, path)
        return {name: archive[name] for name in ARRAYS if name in archive}, recorded


def read_task_keys(path: PathLike) -> dict[str, Any]:
    """The task keys that a case file holds as arrays. A `viscosity` that varies gives its range."""
    if Path(path).is_dir():
        return {}
    keys, names = {}, Task.config_keys()
    with _archive(path, *names) as archive:
        for name in filter(archive.__contains__, names):
            array = np.asarray(archive[name])
            if not array.size and name not in LIST_KEYS[2:]:
                raise UserError(f"{path}: '{name}' is empty")
            if name == "viscosity" and array.dtype.kind in "fiu":
                array = np.array([array.min(), array.max()], np.float32)
            if name not in LIST_KEYS and (array == array.flat[0]).all():  # repeated per case
                array = np.asarray(array.flat[0])
            if array.dtype.kind == "f":  # through text, so that float32(0.03) is read as 0.03
                array = array.astype(str).astype(float)
            keys[name] = array.tolist()
    return plugins.stored(keys)


def reject_unknown_arrays(path: PathLike) -> None:
    if Path(path).is_dir():
        return
    known = [*ARRAYS, "task", *Task.config_keys()]
    with _archive(path) as archive:
        for name in archive.files:
            if name not in known:
                similar = difflib.get_close_matches(name.lower(), known, n=1)
                remedy = f"did you mean '{similar[0]}'?" if similar else "save the file without it"
                raise UserError(
                    f"{path}: the array '{name}' would have no effect, being neither a task key "
                    f"nor one of {', '.join(ARRAYS)}; {remedy}"
                )


def select_task_keys(file_keys: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """Under a range of viscosities, a file's `viscosity` is per case and leaves `task` as it is."""
    is_per_case = isinstance(task.viscosity, tuple)
    return {k: v for k, v in file_keys.items() if not (k == "viscosity" and is_per_case)}


def apply_task_keys(file_keys: Mapping[str, Any], task: Task, fixed: Collection[str] = ()) -> Task:
    """`task` with a file's keys, which must agree with it on the `fixed` ones."""
    keys = select_task_keys(file_keys, task)
    changed = task.changed(keys)
    for key in keys:
        if key in fixed and getattr(changed, key) != getattr(task, key):
            raise UserError(
                f"its '{key}' array gives {keys[key]}, but the task has {key} = "
                f"{plain(getattr(task, key))}; leave out one of them"
            )
    return changed


def scene_task(task: Task) -> Task:
    """Scenes are phiflow's, so a scheme that was left out is the book's."""
    return task if "scheme" in task.given else task.changed({"scheme": "reference"})


def recorded_task(path: PathLike) -> Task | None:
    """The task that a case file says it was made for, if it says."""
    if Path(path).is_dir():
        return None
    with _archive(path, "task") as archive:
        return _recorded(archive, path)


def _recorded(archive: Any, path: PathLike) -> Task | None:
    if "task" not in archive:
        return None
    record = json.loads(str(archive["task"]))
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}; upgrade burgers-rl to read it")
    if strange := [key for key in record["task"] if key not in Task.config_keys()]:
        raise unknown(f"task key in {path}:", strange[0], Task.config_keys())
    return Task.stored((FORMAT_1_DEFAULTS if record["format"] == 1 else {}) | record["task"])


@contextmanager
def _archive(path: PathLike, *wanted: str) -> Iterator[Any]:
    """Open an .npz, having checked the sizes of the `wanted` arrays before any is allocated."""
    if Path(path).suffix.lower() in (".mat", ".h5", ".hdf5"):
        raise UserError(f"{path} is no .npz; docs/own-problem.md shows the lines that convert it")
    try:
        with zipfile.ZipFile(path) as packed:
            for name in packed.namelist():
                if name.removesuffix(".npy") in wanted:
                    _check_header(packed, name, path)
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a readable .npz of cases: {error}") from error


def _check_header(packed: zipfile.ZipFile, name: str, path: PathLike) -> None:
    formats = np.lib.format
    with packed.open(name) as file:
        old = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, _, dtype = header(file)
    if math.prod(shape) * max(dtype.itemsize, 8) > 8 * MAX_VALUES:
        raise UserError(f"{path}: {name} has shape {shape}; the limit is {MAX_VALUES:,} values")


def _read_scenes(folder: Path, task: Task) -> dict[str, np.ndarray]:
    """phiflow 1.x scenes. They store no force, so it is what each step leaves unexplained."""
    scenes = [folder] if (folder / FRAME.format(0)).exists() else sorted(folder.glob("sim_*/"))
    if not scenes:
        raise UserError(f"{folder} is neither a case file nor a folder of sim_NNNNNN scenes")
    task.check_size(len(scenes), "scenes", task.step_count + 1)
    frames = torch.tensor(np.stack([_read_scene(scene, task) for scene in scenes]))
    arrays = {"initial": frames[:, 0].numpy(), "goal": frames[:, -1].numpy()}
    if task.solver.force_is_impulse:
        before = frames[:, :-1].flatten(0, 1).double()
        coasted = step(before, torch.zeros_like(before), task).view_as(frames[:, 1:])
        arrays["force"] = force = ((frames[:, 1:] - coasted) / task.dt).numpy()
        # The original's force is constant. One that is not shows that the physics differ.
        drift = np.ptp(force, axis=1).reshape(len(scenes), -1).max(1) * task.dt
        if drift.max() > 1e-4 * max(1, frames.abs().max().item()):
            raise UserError(
                f"{scenes[drift.argmax()]} was made for another task: no constant force explains "
                "its frames. Check scheme, dt, viscosity and diffusion_substeps."
            )
    return arrays


def _read_scene(scene: Path, task: Task) -> np.ndarray:
    if (scene / FRAME.format(task.step_count + 1)).exists():
        raise UserError(f"{scene} has more than {task.step_count} steps; set step_count to match")
    frames = []
    for k in range(task.step_count + 1):
        path = scene / FRAME.format(k)
        if not path.exists():
            raise UserError(f"{scene} lacks frame {k} ({path.name}) of 0 to {task.step_count}")
        with _archive(path, "arr_0") as archive:
            frame = archive["arr_0"]
        try:
            frames.append(tidy({"initial": frame}, task)["initial"][0])
        except UserError as error:
            raise UserError(f"{path}: {error}".replace("'initial'", "the frame")) from None
    return np.stack(frames)
