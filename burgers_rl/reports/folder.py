"""A report's files on disk. The page ends with their checksums, which tell them from the user's."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from burgers_rl.base import files
from burgers_rl.base.errors import UserError

PAGE, TITLE = "index.html", "<title>burgers-rl comparison</title>"
FIGURES = (
    "learning_curves",
    "error_in_time",
    "per_case",
    *(f"space_time_{x}" for x in ("best", "median", "worst")),
)
NAMES = (
    PAGE,
    "table.csv",
    "table.tex",
    "pairs.csv",
    "side_by_side.gif",
    *(f"{figure}.{kind}" for figure in FIGURES for kind in ("png", "pdf")),
)
_SEAL = b"\n<!-- crc32: "


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content.partition(_SEAL)[0])


def _recogniser(out: Path) -> Callable[[Path], bool]:
    page = (out / PAGE).read_bytes() if (out / PAGE).is_file() else b""
    _, sealed, listed = page.partition(_SEAL)
    if not sealed:  # the first release wrote no checksums
        return lambda path: TITLE.encode() in page
    return lambda path: listed.endswith(b"-->\n") and _checksum(path.read_bytes()) in listed.split()


def check_destination(out: Path, force: bool) -> None:
    """Refuse to replace a file that an earlier report did not write, or that was edited since."""
    if out.is_file():
        raise UserError(f"{out} is a file; the report needs a folder")
    ours = _recogniser(out)
    for name in NAMES:
        files.refuse_existing(out / name, force, ours)


def save(out: Path, contents: Mapping[str, bytes], force: bool) -> Path:
    """The page goes first, and lists the old files too, so a kill leaves none unrecognised."""
    check_destination(out, force)
    ours = _recogniser(out)
    old = [out / name for name in NAMES[1:] if (out / name).is_file() and ours(out / name)]
    sums = {_checksum(content) for content in (*contents.values(), *map(Path.read_bytes, old))}
    files.write(out / PAGE, contents[PAGE] + _SEAL + b" ".join(sorted(sums)) + b" -->\n")
    for name in contents.keys() - {PAGE}:
        files.write(out / name, contents[name])
    for path in old:
        if path.name not in contents:
            path.unlink()
    return out / PAGE
