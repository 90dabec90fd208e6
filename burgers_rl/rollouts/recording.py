"""Demonstrations, stored as a Minari dataset. docs/formats.md describes the layout."""

import importlib.util
import io
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from torch import Tensor

from burgers_rl.base import files
from burgers_rl.base.compilation import get_time_without_compilation
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import pick
from burgers_rl.rollouts.controller import WATCHERS, Controller
from burgers_rl.rollouts.spaces import make_spaces
from burgers_rl.rollouts.trajectories import batches, rollout
from burgers_rl.task import Cases, Task, named
from burgers_rl.task.task import FORMAT_1_DEFAULTS

FORMAT = 2
REPLAY_TOLERANCE = 2e-3  # of an episode's largest value
MAX_ATTRIBUTE_BYTES = 64_000  # Minari stores reset options as HDF5 attributes, which hold 64 KiB
ARRAYS = ("observations", "actions", "rewards")
ENV, VECTOR_ENV = (f"burgers_rl.envs.gym:Burgers{kind}Env" for kind in ("Gym", "Vector"))
_NEEDS_EXTRA = "recordings need the 'record' extra, which installs Minari"


@dataclass(frozen=True, eq=False)
class Recording:
    task: Task
    observations: Tensor  # (episodes, step_count + 1, *observation_shape)
    actions: Tensor  # (episodes, step_count, action_size), within the task's bound
    rewards: Tensor  # (episodes, step_count), unnormalised
    fingerprints: np.ndarray  # the hashes by which `Cases.among` recognises the episodes' cases
    seconds: float  # spent on making it
    cases: Cases | None = None  # of a new recording, for its episodes' reset options

    @classmethod
    def of(
        cls,
        controller: Controller,
        cases: Cases,
        device: torch.device | str = "cpu",
        advance: Callable[[int], object] = int,
    ) -> Self:
        """`advance` is told how many episodes each batch has added."""
        task, started, parts = cases.task, get_time_without_compilation(), []
        task.check_size(len(cases), "episodes", task.step_count + 1)
        for batch in batches(cases):
            run = rollout(task, batch, controller, device, transfer=True)
            parts.append((run.observations, task.bounded(run.actions), run.rewards))
            advance(len(batch))
        observations, actions, rewards = (torch.cat(x).cpu() for x in zip(*parts, strict=True))
        seconds = get_time_without_compilation() - started
        return cls(task, observations, actions, rewards, cases.keys(), seconds, cases)


def is_recording(path: PathLike) -> bool:
    return Path(path, "data", "metadata.json").is_file()


def check_destination(path: PathLike, force: bool) -> None:
    files.refuse_existing(path, force, folder=True)
    if os.path.lexists(path) and not (is_recording(path) and os.listdir(path) == ["data"]):
        raise UserError(f"{path} is not a recording, so --force will not replace it")
    if importlib.util.find_spec("minari") is None:
        raise UserError(_NEEDS_EXTRA)


def _get_reset_attributes(cases: Cases | None, index: int, case_id: int) -> dict[str, Any]:
    """The `seed` and `options` with which `reset` reproduces an episode, in Minari's flat keys."""
    if cases is None or cases.initial[index].nbytes > MAX_ATTRIBUTE_BYTES:
        return {}
    arrays = pick(cases.arrays(), ["initial", "goal", "viscosity"])
    options = {f"options/{name}": array[index] for name, array in arrays.items()}
    return options | {"options/case_id": case_id, "seed": case_id}


def _make_dataset_id(path: PathLike) -> str:
    """`namespace/name-vN`. Under Minari's root, the namespace is the parent directory's path."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    root, path = Path(os.path.abspath(root)), Path(os.path.abspath(path))
    parts = path.relative_to(root).parts if root in path.parents else [path.name]
    name = "/".join(re.sub(r"[^-\w]", "_", part) for part in parts)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _hdf5(recording: Recording) -> bytes:
    """Minari's layout, built in memory: HDF5 crashes the process when a disk write fails."""
    import h5py

    steps, content = recording.task.step_count, io.BytesIO()
    ends = np.arange(steps) == steps - 1
    with h5py.File(content, "w") as file:
        for k, key in enumerate(recording.fingerprints.tolist()):
            episode = file.create_group(f"episode_{k}")
            episode.attrs.update({"id": k, "case_id": key, "total_steps": steps})
            episode.attrs.update(_get_reset_attributes(recording.cases, k, key))
            episode.update({name: getattr(recording, name)[k].numpy() for name in ARRAYS})
            episode.update({"terminations": ends, "truncations": np.zeros_like(ends)})
            episode.create_group("infos")
    return content.getvalue()


def save(recording: Recording, path: PathLike, source: str) -> None:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    task, content = recording.task, _hdf5(recording)
    observations, actions = make_spaces(task)
    if recording.actions.abs().max() > np.float32(task.max_force):  # actuators have no bound
        actions = Box(-np.inf, np.inf, actions.shape, np.float32)
    spec = EnvSpec("Burgers-v2", ENV, kwargs=task.to_dict(), vector_entry_point=VECTOR_ENV)
    count = len(recording.rewards)
    metadata = {
        "dataset_id": _make_dataset_id(path),
        "minari_version": minari.__version__,
        "algorithm_name": Path(source).name or source,  # a run's local path is no one's business
        "total_episodes": count,
        "total_steps": count * task.step_count,
        "dataset_size": round(len(content) / 1e6, 1),
        "burgers_rl": {"format": FORMAT, "task": task.to_dict(), "seconds": recording.seconds},
    }
    with files.replacing(path) as scratch:
        scratch.mkdir()
        MinariStorage.new(scratch / "data", observations, actions, spec).update_metadata(metadata)
        (scratch / "data" / "main_data.hdf5").write_bytes(content)


def _stated_task(metadata: dict[str, Any]) -> tuple[Task | None, list[str]]:
    """The task that a dataset names, if any, and the wrappers that it was collected behind."""
    if ours := metadata.get("burgers_rl"):
        if ours["format"] > FORMAT:
            raise UserError(f"it has format {ours['format']}; upgrade burgers-rl")
        return Task.stored(ours["task"]), []
    spec = json.loads(metadata.get("env_spec") or "{}")
    if spec.get("entry_point") != ENV:
        return None, []
    keys = spec["kwargs"] | (spec["kwargs"].get("domain") or {})
    name, is_v0 = keys.get("task"), spec["id"].endswith("-v0") or keys.get("book_defaults")
    if is_v0 and not name:
        keys = FORMAT_1_DEFAULTS | keys
    elif is_v0 or spec["id"].endswith("-v1") or keys.get("v1_defaults"):
        keys = named.get_v1_defaults(name, keys.get("backend")) | keys
    if name:
        keys = named.keys(name) | keys
    if keys.get("backend") == "phiflow":
        keys["scheme"] = "reference"
    wrappers = [wrapper["name"] for wrapper in spec["additional_wrappers"]]
    return Task.stored(keys), [name for name in wrappers if name not in WATCHERS]


def about(path: PathLike) -> tuple[dict[str, Any], Task | None]:
    """A dataset's metadata, and the task that it names."""
    try:
        metadata = _metadata(path)
        return metadata, _stated_task(metadata)[0]
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} as a recording: {error}") from error


def _metadata(path: PathLike) -> dict[str, Any]:
    return dict(json.loads(Path(path, "data", "metadata.json").read_bytes()))


def _shows_its_cases(task: Task) -> bool:
    unseen = task.hidden_cells or task.sensor_noise or isinstance(task.viscosity, tuple)
    return task.sensing.whole_field and not unseen


class _Replay(Controller):
    def __init__(self, task: Task, actions: Tensor) -> None:
        super().__init__(task)
        self._actions = iter(actions.unbind(1))

    def act(self, obs: Tensor) -> Tensor:
        return next(self._actions)


def _replayed_rewards(cases: Cases, observations: Tensor, actions: Tensor) -> Tensor:
    """The true rewards of recorded actions, which must lead to the recorded observations."""
    run = rollout(cases.task, cases, _Replay(cases.task, actions))
    error, size = (
        x.flatten(1).abs().amax(1) for x in (run.observations - observations, observations)
    )
    if len(wrong := (error > REPLAY_TOLERANCE * size).nonzero()):
        raise UserError(
            f"under this task, the actions of episode {int(wrong[0])} do not lead to its "
            "observations; it was made with other physics, or behind a wrapper"
        )
    return run.rewards


def _read(path: PathLike, task: Task) -> tuple[list[Tensor], np.ndarray]:
    """Reads the HDF5 file itself: Minari's loader may import an env that the dataset names."""
    import h5py

    steps, arrays = task.step_count, []
    shapes = [(steps + 1, *task.observation_shape), (steps, task.action_size), (steps,)]
    with h5py.File(Path(path, "data", "main_data.hdf5"), "r") as file:
        task.check_size(len(file), "episodes", steps + 1)
        if not (episodes := [file[f"episode_{k}"] for k in range(len(file))]):
            raise UserError("it has no episodes")
        for name, shape in zip(ARRAYS, shapes, strict=True):
            stored = [episode[name] for episode in episodes]
            if any(getattr(array, "shape", None) != shape for array in stored):
                raise UserError(f"its {name} are not all shaped {shape}, as whole episodes are")
            arrays.append(torch.tensor(np.stack([array[()] for array in stored])).float())
            if not arrays[-1].isfinite().all():
                raise UserError(f"its {name} hold a NaN or an infinity")
        # `combine_datasets` keeps `seed` and drops `case_id`; older recordings have only `seed`.
        case_ids = [int(x.attrs.get("case_id", x.attrs.get("seed", 0))) % 2**63 for x in episodes]
        return arrays, np.array(case_ids, np.int64)


def load(path: PathLike, task: Task | None = None) -> Recording:
    """A Minari dataset of our episodes, whoever wrote it. `task` is the one in use, if known.

    Under that task the episodes are replayed, where they show enough, to prove what they are.
    """
    if importlib.util.find_spec("h5py") is None:
        raise UserError(_NEEDS_EXTRA)
    try:
        metadata = _metadata(path)
        if metadata["data_format"] != "hdf5":
            raise UserError(f"it is stored as {metadata['data_format']}; only hdf5 is read")
        (stated, wrappers), ours = _stated_task(metadata), metadata.get("burgers_rl", {})
        if (own := stated or task) is None:
            raise UserError("it names no task")
        (observations, actions, rewards), keys = _read(path, own)
        actions = own.bounded(actions.flatten(0, 1)).view_as(actions)
        if visible := _shows_its_cases(own):
            initial, goal, _ = own.read(observations[:, 0])
            cases = Cases(initial.numpy(), goal.numpy(), task=own)
            keys = np.concatenate([cases.fingerprints(), keys])
        if own == task and visible and not own.plant.is_disturbed:
            true_rewards = _replayed_rewards(cases, observations, actions)
            rewards = rewards if ours else true_rewards
        elif (wrappers or not stated) and task in (None, own):
            cause = f"was collected behind {wrappers[0]}" if wrappers else "names no task"
            raise UserError(f"it {cause}, and its episodes cannot be checked by replaying them")
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} as a burgers-rl recording: {error}") from error
    return Recording(own, observations, actions, rewards, keys, ours.get("seconds", 0.0))
