"""A run on disk. docs/formats.md lists its files.

The latest checkpoint holds everything, the log and the best policy included. The other files
are copies, so a kill at any instant leaves one consistent state, and a damaged one is restored.
"""

import json
import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from burgers_rl.base import files, plugins
from burgers_rl.base.errors import BusyError, UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.experiment import checkpoint, format1, logs
from burgers_rl.experiment.checkpoint import FORMAT, DamagedError
from burgers_rl.experiment.config import find_local_keys, read_config
from burgers_rl.experiment.data import united

log = logging.getLogger("burgers_rl")
PACKAGES = ("burgers-rl", "torch", "numpy", "stable-baselines3")
State = dict[str, Any]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _is_truncated(text: str, first_config: dict[str, Any]) -> bool:
    """Whether config.toml lacks its last entry. A prefix of the file can still be valid TOML."""
    current_keys = format1.upgraded(first_config)
    entries = [(key, value) for key, value in first_config.items() if key in current_keys]
    return any(
        tomli_w.dumps({key: value}).rstrip() not in text
        and not re.search(rf"^{re.escape(key)} *=.*[^[\n]\n", text, re.MULTILINE)  # edited
        for key, value in entries[-1:]
    )


def _blank_local_paths(config: dict[str, Any]) -> dict[str, Any]:
    """None stands for a path that a restored file takes from the other, intact one."""
    return config | dict.fromkeys(find_local_keys(config))


class ExperimentFolder:
    """Reading needs no lock and writes nothing. Writing happens inside `locked()`."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._latest, self._previous, self._best = (
            self.path / f"{name}.safetensors" for name in ("latest", "previous", "best")
        )
        self._latest_is_damaged = False
        self._rows_published: int | None = None
        self._behind: set[str] = set()  # logs that could not be written
        self._description: State = {}  # by file name, what `describe` wrote; saved in checkpoints
        self._restored: State = {}  # by file name, the checkpoint's copies of damaged files

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def record(self) -> dict[str, Any]:
        """What the run was started with: format, versions, config and a hash of its data."""
        path = self.path / "run.json"
        if not self.is_run:
            raise UserError(f"{self.path} is not a run folder: it has no run.json")
        try:
            record = dict(json.loads(path.read_bytes()))
            int(record["burgers_rl_format"]), dict(record["config"])
        except (ValueError, KeyError, TypeError):
            record = self._restore_file(
                path,
                "is damaged or is not a burgers-rl record",
                f"restore it from a backup, or use {self._best} as a target or as start_from",
            )
        if (version := int(record["burgers_rl_format"])) > FORMAT:
            raise UserError(f"{self.path} has format {version}; upgrade burgers-rl to read it")
        return plugins.stored(record)

    def config(self) -> dict[str, Any]:
        """The readable config, which holds the present budget."""
        path, started_with = self.path / "config.toml", self.record()["config"]
        if not path.exists():
            return self._load_copy(path) or started_with
        if _is_truncated(path.read_text("utf-8", errors="replace"), started_with):
            remedy = "delete it, and the config in run.json applies, with the run's first budget"
            return dict(self._restore_file(path, "is truncated", remedy))
        try:
            return read_config(path)
        except UserError as error:
            raise UserError(f"{error}; correct it, or delete it to restore it") from error

    def _load_copy(self, path: Path) -> Any:
        """The newest checkpoint's copy of the content of `path`, or None if there is none."""
        with suppress(UserError, KeyError):  # no intact checkpoint, no copy, or a path is lost
            content = (self.state() or {})["files"][path.name]
            config, intact = content.get("config", content), self._read_intact_keys()
            config |= {key: intact[key] for key, value in config.items() if value is None}
            return content
        return None

    def _read_intact_keys(self) -> dict[str, Any]:
        """The config keys that can still be parsed from run.json and config.toml."""
        keys: dict[str, Any] = {}
        with suppress(ValueError, KeyError, TypeError):
            keys |= json.loads((self.path / "run.json").read_bytes())["config"]
        with suppress(UserError):
            keys |= read_config(self.path / "config.toml")
        return plugins.stored(keys)

    def _restore_file(self, path: Path, problem: str, remedy: str) -> Any:
        """The content of a damaged file. The next start of training rewrites the file."""
        if path.name not in self._restored:
            if (content := self._load_copy(path)) is None:
                raise UserError(f"{path} {problem}, and no checkpoint has a copy; {remedy}")
            log.warning("%s %s; using the copy in the checkpoint", path, problem)
            self._restored[path.name] = content
        return self._restored[path.name]

    def state(self) -> State | None:
        """The newest intact checkpoint; None before the first save."""
        problems = []
        for path in (self._latest, self._previous):
            try:
                state = checkpoint.load(path)
            except FileNotFoundError:
                continue
            except DamagedError as error:
                problems.append(str(error))
                continue
            self._latest_is_damaged = bool(problems)
            if problems:
                log.warning("%s; using %s, from step %d", problems[0], path.name, state["steps"])
            return state
        if problems or self._best.exists():
            raise UserError(
                f"{'; '.join(problems) or f'{self._latest} is missing'}. If {self._best.name} is "
                f"intact, start a new run from it with --set start_from={self.path}"
            )
        return None

    def policy(self, which: str = "best") -> State:
        """The `best` (by validation cost) or the `latest` policy, as `policies.pack` made it."""
        if which not in ("best", "latest"):
            raise unknown("checkpoint", which, ["best", "latest"])
        self.record()
        if which == "best":
            try:
                return checkpoint.load(self._best)
            except FileNotFoundError:
                pass
            except DamagedError as error:
                log.warning("%s; using the copy in the latest checkpoint", error)
        if (state := self.state()) is None:
            raise UserError(f"{self.path} has no checkpoint yet")
        return dict(state[which])

    def rows(self) -> list[logs.Row]:
        """The log: one row per validation."""
        self.record()
        state = self.state()
        return json.loads(state["rows"]) if state else []

    def seen_cases(self) -> dict[str, np.ndarray]:
        """The marks of the stored cases that the run `trained` and `validated` on."""
        path, record = self.path / "cases.safetensors", self.record()
        try:
            seen = checkpoint.load(path)
        except FileNotFoundError:
            seen = self._load_copy(path) or {}
        except DamagedError:
            remedy = f"delete it, and rebuild it with `burgers-rl train {self.path}`"
            seen = self._restore_file(path, "is damaged", remedy)
        old = format1.standard_marks(record["config"]) if record["burgers_rl_format"] == 1 else {}
        return united(seen, old)

    def refuse_foreign(self) -> None:
        if self.is_run or not self.path.exists():
            return
        ours = (".lock", files.PARTIAL)  # all that a trainer leaves if killed in its first instant
        others = not self.path.is_dir() or any(not n.endswith(ours) for n in os.listdir(self.path))
        if others and not self.is_run:  # a trainer may have made it a run meanwhile
            raise UserError(f"{self.path} exists and is not a run; choose a new or empty folder")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock when its holder dies, if the file system has flock.

        Otherwise filelock uses a marker file, which can outlive a killed trainer.
        """
        import filelock

        self.refuse_foreign()
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BusyError(
                f"another trainer is using {self.path}; if none is running, delete "
                f"{lock.lock_file}, which a killed trainer leaves on a file system without flock"
            ) from None
        except OSError as error:
            raise UserError(f"cannot write or lock {lock.lock_file}: {error.strerror}") from error
        try:
            for leftover in filter(Path.is_file, self.path.glob(f".*{files.PARTIAL}")):
                leftover.unlink()
            self._rows_published = None
            yield
        finally:
            lock.release()

    def create(
        self, config: dict[str, Any], inputs: dict[str, str], origins: dict[str, Any]
    ) -> None:
        record = {"burgers_rl_format": FORMAT, "versions": versions(), "inputs": inputs}
        self._write_record(record | {"origins": origins, "config": config})

    def _write_record(self, record: dict[str, Any]) -> None:
        files.write(self.path / "run.json", json.dumps(record, indent=2))

    def describe(self, config: dict[str, Any], seen: dict[str, np.ndarray]) -> None:
        record, seen = self.record(), united(seen, self.seen_cases())
        if "run.json" in self._restored:
            self._write_record(record)
        files.write(self.path / "config.toml", tomli_w.dumps(config))
        files.write(self.path / "cases.safetensors", checkpoint.dumps(seen))
        self._restored.clear()
        self._description = {
            "run.json": record | {"config": _blank_local_paths(record["config"])},
            "config.toml": _blank_local_paths(config),
            "cases.safetensors": seen,
        }

    def save(self, state: State) -> None:
        content = checkpoint.dumps({"files": self._description} | state)
        backup = None if self._latest_is_damaged else self._previous
        with files.replacing(self._latest, backup) as scratch:
            scratch.write_bytes(content)
        self._latest_is_damaged = False
        self.publish(state)

    def publish(self, state: State) -> None:
        """Bring the best checkpoint and the logs in line with a saved state."""
        try:  # after a fall back to the previous checkpoint, the file can be the better one
            outdated = state["best"]["val_cost"] < checkpoint.load(self._best)["val_cost"]
        except (FileNotFoundError, DamagedError):
            outdated = True
        if outdated:
            files.write(self._best, checkpoint.dumps(state["best"]))
        rows = json.loads(state["rows"])
        written, self._rows_published = self._rows_published, None
        with self._catching_up("tensorboard"):
            events = self.path / "tensorboard" / "events.out.tfevents.0.burgers-rl"
            logs.append_events(events, rows, written)
            self._rows_published = len(rows)
        with self._catching_up("progress.csv"):
            files.write(self.path / "progress.csv", logs.to_csv(rows), patience=0)

    @contextmanager
    def _catching_up(self, name: str) -> Iterator[None]:
        """A log is only a copy, so one that Excel holds open on Windows must not end the run."""
        try:
            yield
            self._behind.discard(name)
        except (UserError, OSError) as error:
            if name not in self._behind:
                log.warning("%s; %s catches up at the next save or start", error, name)
            self._behind.add(name)
