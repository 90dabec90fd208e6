"""We replace only what we wrote, and a failed or killed write leaves one message and no litter."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, TINY_TASK, as_flags, run_python, skip_without
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from burgers_rl import ExperimentFolder, compare, drawing, train
from burgers_rl.api import comparing
from burgers_rl.base import files
from burgers_rl.cli.parser import build_parser
from burgers_rl.experiment import process

SMALL = " ".join(as_flags(TINY_TASK))
# Each command that writes a file, and that file.
WRITERS = {
    "generate": (f"generate out/x.npz --count 200 {SMALL}", "out/x.npz"),
    "evaluate": (f"evaluate zero --range 0:9 --save out/x.npz {SMALL}", "out/x.npz"),
    "render": (f"render zero --out out/x.png {SMALL}", "out/x.png"),
    "compare": (f"compare zero --range 0:2 --out out {SMALL}", "out/index.html"),
    "record": (f"record zero --count 20 --out out/x {SMALL}", "out/x"),
    "export": ("export small --out out/x.pt2", "out/x.pt2"),
}


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture
def _quick_reports(monkeypatch):
    """Drawing takes seconds, and has its own tests."""
    page = {"index.html": b"<title>burgers-rl comparison</title>", "table.csv": b"cost"}
    monkeypatch.setattr(comparing, "build_report", lambda *args: page)


def test_every_command_with_force_is_covered():
    [commands] = [x.choices for x in build_parser()._actions if isinstance(x.choices, dict)]
    forcible = {name for name, parser in commands.items() if "--force" in parser.format_usage()}
    assert forcible == {*WRITERS, "sweep"}  # whose report is compare's


@pytest.mark.parametrize("name", WRITERS)
def test_the_users_files_and_folders_are_left_alone(cli, name):
    command, path = WRITERS[name][0].split(), Path(WRITERS[name][1])
    path.mkdir(parents=True)
    (path / "thesis.tex").write_text("mine")
    before = contents()
    assert cli(*command, "--force", status=2).count("\n") == 1
    assert contents() == before
    shutil.rmtree(path)
    path.write_text("mine")
    assert str(path) in cli(*command, status=2)
    assert contents() == {Path("out"): False, path: b"mine"}


def test_the_working_folder_is_no_output(cli):
    assert "not a file" in cli("generate", ".", "--force", status=2)
    assert "not a recording" in cli("record", "zero", "--out", ".", "--force", status=2)


@pytest.mark.needs("minari")
def test_a_full_disk_gives_one_message_and_leaves_nothing():
    train("small", TINY, steps=0, progress=False)
    before = contents()
    out = run_python(
        "import contextlib, io, json, resource, matplotlib.figure\n"
        "from burgers_rl.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))\n"
        f"for command, _ in {list(WRITERS.values())}:\n"
        "    with contextlib.redirect_stderr(errors := io.StringIO()):\n"
        "        print(json.dumps([main(command.split()), errors.getvalue()]))\n",
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    results = [json.loads(line) for line in out.splitlines() if line.startswith("[")]
    assert results == [
        [2, f"burgers-rl: error: cannot write {path}: File too large\n"]
        for _, path in WRITERS.values()
    ]
    assert contents() == before


@pytest.mark.usefixtures("_quick_reports")
@pytest.mark.parametrize("name", ["generate", "record", "compare"])
def test_a_terminated_write_leaves_nothing(cli, name, monkeypatch, capsys):
    if name == "record":
        skip_without("minari")
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit, match="143"):
            cli(*WRITERS[name][0].split())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert capsys.readouterr().err == "burgers-rl: terminated\n"
    assert not contents()


@pytest.mark.needs("minari")
def test_the_next_write_removes_what_a_killed_one_left(cli):
    def kill_while_writing(name):
        code = (
            "import os; from burgers_rl.base import files\n"
            f"with files.replacing('out/{name}') as scratch: scratch.mkdir(); os._exit(9)"
        )
        assert subprocess.run([sys.executable, "-c", code]).returncode == 9
        return next(Path("out").glob(f".{name}.*"))

    _, abandoned, recent = map(kill_while_writing, "xyz")
    (theirs := Path("out/.film.1.partial")).touch()
    for path in (abandoned, theirs):
        os.utime(path, (0, 0))
    cli(*WRITERS["record"][0].split())
    assert set(Path("out").iterdir()) == {Path("out/x"), recent, theirs}


@pytest.mark.usefixtures("_quick_reports")
def test_a_report_replaces_only_an_earlier_reports_files(cli):
    command = WRITERS["compare"][0].split()
    cli(*command)
    cli(*command)
    for name in ("table.csv", "index.html", "per_case.pdf"):
        with open(f"out/{name}", "a") as file:
            file.write("my notes")
        before = contents()
        assert name in cli(*command, status=2)
        assert contents() == before
        cli(*command, "--force")
    assert Path("out/per_case.pdf").read_text() == "my notes"


@pytest.mark.usefixtures("_quick_reports")
def test_a_report_of_the_first_release_is_replaced_whole():
    shutil.copytree(ROOT / "figures" / "comparison", "out")
    page = Path("out/index.html")
    page.write_text(page.read_text().partition("\n<!-- crc32")[0])
    compare("zero", out="out", config=TINY_TASK, range="0:2")
    assert sorted(os.listdir("out")) == ["index.html", "table.csv"]


@pytest.mark.parametrize("kind", ["gif", "png", "pdf"])
def test_our_own_pictures_are_recognised(cli, kind):
    cli("render", "zero", "--out", f"x.{kind}", *as_flags(TINY_TASK | {"step_count": 1}))
    files.refuse_existing(f"x.{kind}", False, drawing.is_our_picture)


def test_tensorboard_follows_a_resume_and_a_torn_end_is_mended():
    train("run", TINY, algo="diffphys", steps=32, progress=False)
    [path] = Path("run/tensorboard").iterdir()
    with path.open("rb") as held:  # as TensorBoard's server holds it
        first = held.read()
        train("run", steps=64, progress=False)
        second = first + held.read()
    assert len(second) > len(first)
    assert second == path.read_bytes()
    path.write_bytes(second[:-9])
    rows = train("run", steps=96, progress=False).rows
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val_cost")
    assert [event.step for event in events] == [row["steps"] for row in rows]


def test_files_that_windows_holds_open_do_not_end_a_run(monkeypatch, caplog):
    replace, glances = os.replace, iter([True, True])

    def as_on_windows(source, target):
        name = Path(target).name
        if name == "progress.csv" or (name == "latest.safetensors" and next(glances, False)):
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_on_windows)
        assert train("run", TINY, algo="diffphys", steps=64, progress=False).steps == 64
    assert caplog.text.count("progress.csv catches up") == 1
    train("run", progress=False)
    assert Path("run/progress.csv").read_text().count("\n") == 1 + len(
        ExperimentFolder("run").rows()
    )


def test_apples_gpu_is_refused(cli, monkeypatch):
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *args, device=None, **keys: zeros(*args, **keys))
    assert "only cpu and cuda" in cli("evaluate", "zero", "--device", "mps", status=2)


def test_the_callers_cuda_generators_are_put_back(monkeypatch):
    states = {0: "mine", 1: "mine too"}
    for name, fake in {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "get_rng_state": states.__getitem__,
        "set_rng_state": lambda state, device: states.update({device: state}),
        "manual_seed_all": lambda seed: states.update({0: seed, 1: seed}),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with process.borrowed(1):
        process.seed_globals(np.random.default_rng(0), torch.device("cuda", 0))
        assert states[0] != "mine"
    assert states == {0: "mine", 1: "mine too"}
