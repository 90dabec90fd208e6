"""Every output is checked and written here.

A write leaves the old version or the new one, never a part, and what the user made is replaced
only with `force`.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from burgers_rl.base.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"  # ending of a file or folder that is still being written
ABANDONED = 3600  # seconds after which a partial file's writer counts as dead
_SCRATCH = re.compile(rf"\.(?P<target>.+)\.(?P<writer>\w+){re.escape(PARTIAL)}")
_WRITER = "burgers_rl_"


def refuse_existing(
    path: PathLike,
    force: bool,
    ours: Callable[[Path], bool] = lambda path: False,
    folder: bool = False,
) -> None:
    """Call before long work, so that the user hears of a clash at once.

    `ours` recognises an earlier output that may be replaced without `force`.
    """
    path = Path(path)
    if path.exists() and not (path.is_dir() if folder else path.is_file()):
        raise UserError(f"cannot write {path}: it is not a {'folder' if folder else 'file'}")
    if os.path.lexists(path) and not (force or (path.exists() and ours(path))):
        raise UserError(f"{path} exists; pass --force to replace it")
    home = next(parent for parent in path.absolute().parents if parent.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise UserError(f"cannot write {path}: {home} is not a writable folder")


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _tidy(target: Path) -> None:
    """A writer that was killed outright could not remove its scratch, so the next one does."""
    for path in target.parent.glob(f".*{PARTIAL}"):
        if match := _SCRATCH.fullmatch(path.name):
            with suppress(OSError):
                old = time.time() - path.stat().st_mtime > ABANDONED
                if match["target"] == target.name or (old and match["writer"].startswith(_WRITER)):
                    _remove(path)


def _move(source: Path, target: Path, patience: float) -> None:
    """Windows refuses to move a file that a reader has open, and most readers soon close it."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(0.05)
    source.replace(target)


@contextmanager
def replacing(path: PathLike, backup: Path | None = None, patience: float = 5) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, which replaces `path` if the block succeeds.

    The old file, if there is one, then moves to `backup`. Compiled libraries can crash on a full
    disk, so let them write into memory, and write the bytes from Python.
    """
    target = Path(path).absolute()
    scratch, aside = (
        target.parent / f".{target.name}.{_WRITER}{os.getpid()}{role}{PARTIAL}"
        for role in ("", "_old")
    )
    new_folders = [parent for parent in target.parents if not os.path.exists(parent)]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _tidy(target)
        yield scratch
        for part in filter(Path.is_file, [scratch, *scratch.rglob("*")]):
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        backup = aside if scratch.is_dir() else backup  # no rename replaces a folder
        if backup and target.exists():
            _move(target, backup, patience)
        _move(scratch, target, patience)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if os.path.exists(aside) and not target.exists():
            aside.rename(target)
        _remove(scratch)
        _remove(aside)
        for parent in new_folders:
            with suppress(OSError):  # it is empty only if the write failed
                parent.rmdir()


def write(path: PathLike, content: str | bytes, patience: float = 5) -> None:
    """Replace `path` with `content` in one step."""
    with replacing(path, patience=patience) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
