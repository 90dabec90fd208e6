"""The manual's commands and snippets run as printed. Only the clock is sped up."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from multiprocessing.pool import ThreadPool
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT, run_python, skip_without

from burgers_rl import benchmarks, learners, train
from burgers_rl.experiment.loop import Progress

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.S | re.M)


@pytest.fixture
def _hurried(monkeypatch):
    used = Progress.used
    monkeypatch.setattr(
        Progress, "used", lambda p, unit: used(p, unit) * (1 if unit == "steps" else 600)
    )

    def trial(folder, config, cwd):  # in this process, whose clock is the fast one
        train(folder, config, progress=False)

    monkeypatch.setattr("burgers_rl.sweeps.local.run_trial", trial)
    monkeypatch.setattr("burgers_rl.sweeps.local.ThreadPool", lambda workers: ThreadPool(1))
    shutil.copytree(ROOT / "experiments", "experiments")


@pytest.mark.usefixtures("_hurried")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_a_page_runs_as_printed(page, cli):
    if page.stem in ("own-problem", "training"):
        skip_without("minari")
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "burgers-rl":
                assert cli(*words)
            elif program == "make":
                assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            else:
                assert program in ("source", "tensorboard")


@pytest.mark.usefixtures("_hurried")
def test_the_notebook_goes_from_nothing_to_a_comparison():
    notebook, names = nbformat.read(ROOT / "experiments" / "tour.ipynb", 4), {}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    assert "runs/tour-ppo" in Path("runs/tour-report/table.csv").read_text()


@pytest.mark.usefixtures("_hurried")
def test_the_short_scripts(monkeypatch, capsys):
    for name in ("train", "train_fixed_set", "evaluate", "render"):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(f"experiments/{name}.py")
    assert "ground-truth" in capsys.readouterr().out
    assert Path("runs/ppo/case0.gif").exists()
    assert Path("runs/fixed_set/best.safetensors").exists()


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "data" / "README.md", ROOT / "burgers_rl" / "keys.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(",? ", "-", title.lower()) for title in titles]


def test_the_architecture_page_matches_the_import_contract():
    [contract] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    rows = re.findall(r"^\| (`[^|]*`) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"][::-1]


@pytest.mark.needs("phi")
def test_bench_sets_each_learners_work_against_the_same_work_of_stock_ppo(monkeypatch):
    def clock(work, seconds, warm_up):
        return 4.0 if isinstance(work.func.__self__, learners.StockPpo) else 0.5

    monkeypatch.setattr("burgers_rl.benchmarks.learners.clock", clock)
    rows = {(r["what"], r["size"]): r for r in benchmarks.run(["learners"], seconds=0)}
    assert len(rows) == len(learners.BUILT_IN) + 1
    for key, unit, ours, theirs in (
        (("train ppo", "64 x 32"), "steps/s", 64 * 32, 3200),
        (("train diffphys", "2 x 32^2"), "steps/s", 64, 64),
        (("train bc", "128 x 32"), "samples fitted/s", 128 * 32, 10 * 3200),
        (("train dynamics", "32 x 32"), "samples fitted/s", 64 * 128, 10 * 3200),
    ):
        found = [rows[key][name] for name in ("unit", "ours", "theirs", "ratio")]
        assert found == [unit, ours / 0.5, theirs / 4, pytest.approx(8 * ours / theirs)]


def test_the_demo_runs_from_an_installed_wheel(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "burgers_rl", "source/burgers_rl")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"], check=True)
    wheel = next(Path().glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", wheel], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    code = "import burgers_rl as b; b.load_policy('pretrained'); b.keys(); print(b.__file__)"
    out = run_python(code)
    assert out.startswith(str(tmp_path))
    demo = ["site/bin/burgers-rl", "demo", "--minutes", "0.05"]
    assert "ground-truth" in subprocess.run(demo, check=True, capture_output=True, text=True).stdout
    assert Path("runs/demo/demo.gif").exists()
