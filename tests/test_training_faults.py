"""Training in threads, on few cases, with damaged files and with an empty numba cache."""

import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import DATA, TINY, TINY_TASK

from burgers_rl import Cases, ExperimentFolder, Task, UserError, evaluate, info, train
from burgers_rl.base.compilation import make_kernel_decorator
from burgers_rl.experiment import checkpoint
from burgers_rl.learners import DiffPhys

SETTINGS = TINY_TASK | {"algo": "diffphys", "widths": [4, 6], "n_envs": 4}


def save_cases(case_count):
    Cases.draw(Task(**TINY_TASK), case_count).save("cases.npz")
    return SETTINGS | {"data_path": "cases.npz"}


def test_train_in_threads_equals_sequential():
    def train_weights(directory, seed):
        train(directory, TINY, seed=seed, steps=96, progress=False)
        return ExperimentFolder(directory).policy("latest")["weights"]

    expected = [train_weights(f"sequential{seed}", seed) for seed in range(3)]
    generator_state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(train_weights, "abc", range(3)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_train_compilation_is_excluded_from_minutes(monkeypatch):
    from numba.core import event

    clock = SimpleNamespace(seconds=0.0)

    class CompilingLearner(DiffPhys):
        def advance(self, remaining, rng):
            if remaining == 1:
                with event.trigger_event("numba:compiler_lock"):
                    clock.seconds += 600
            clock.seconds += 20
            return super().advance(remaining, rng)

    make_kernel_decorator()  # registers the listener
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    progress = train("run", TINY, algo=CompilingLearner, minutes=0.9, progress=False)
    assert (progress.rollouts, progress.seconds) == (3, pytest.approx(60))


def test_progress_bar_budget_used_by_first_rollout_shows_no_negative_time(capsys):
    train("run", TINY, algo="diffphys", steps=16)
    output = capsys.readouterr().err
    assert "100%" in output
    assert "<-" not in output


@pytest.mark.parametrize("name", ["run.json", "config.toml", "cases.safetensors"])
def test_run_truncated_file_is_restored_from_checkpoint(name, caplog):
    train("run", save_cases(6), test_range="0:2", val_range="2:4", steps=16, progress=False)
    train("run", steps=32, progress=False)  # run.json keeps the first budget
    path, expected_info = Path("run", name), info("run")
    content = path.read_bytes()
    line_boundary = content.rfind(b"\n", 0, len(content) // 2) + 1  # a prefix that is valid TOML
    for size in (0, line_boundary, len(content) // 2, len(content) - 2):
        path.write_bytes(content[:size])
        assert info("run") == expected_info
        assert evaluate("run", data="cases.npz")[0].seen == {"trained": 2, "validated": 2}
    assert name in caplog.text
    assert train("run", progress=False).steps == 32
    caplog.clear()
    evaluate("run")
    assert name not in caplog.text


@pytest.mark.parametrize("name", ["config.toml", "cases.safetensors"])
def test_run_truncated_file_without_copy_gives_working_remedy(name):
    path = Path(shutil.copytree(DATA / "format2" / "run", "run"), name)
    os.truncate(path, 40)
    with pytest.raises(UserError, match=f"{name}.*delete it"):
        train("run", steps=96, progress=False)
    path.unlink()
    assert train("run", steps=96, progress=False).steps == 96
    assert path.exists()


def test_train_mistyped_config_edit_is_rejected():
    train("run", TINY, algo="diffphys", steps=0, progress=False)
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace("steps = 0", "steps = 1oo"))
    with pytest.raises(UserError, match="1oo.*correct it"):
        train("run", progress=False)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_train_stale_lock_without_flock_names_lock_file(monkeypatch):
    def fail_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    lock_path = Path("run/.lock")
    lock_path.parent.mkdir()
    lock_path.write_text("12345\nanother-node\n")
    with pytest.raises(UserError, match=r"delete \S*run.\.lock"):
        train("run", TINY, algo="diffphys", steps=16, progress=False)
    lock_path.unlink()
    assert train("run", TINY, algo="diffphys", steps=16, progress=False).steps == 16


def test_checkpoint_log_above_header_limit_round_trips():
    row = json.dumps({f"metric_{index}": 1 / 3 for index in range(14)})
    rows = f"[{', '.join([row] * 240_000)}]"
    assert len(rows) > 10**8
    Path("state").write_bytes(checkpoint.dumps({"rows": rows, "weight": torch.ones(2)}))
    state = checkpoint.load(Path("state"))
    assert (state["rows"] == rows, state["weight"].tolist()) == (True, [1, 1])


@pytest.mark.parametrize(
    ("case_count", "ranges", "expected"),  # expected: scored, trained-on and validated-on counts
    [
        (1, {}, (1, 1, 1)),
        (1, {"test_range": "0:1", "val_range": "0:1"}, (1, 1, 1)),
        (1, {"test_range": "0:1", "val_range": "0:1", "train_range": "0:1"}, (1, 1, 1)),
        (2, {"test_range": "0:1", "val_range": "1:2"}, (1, 0, 0)),
        (5, {"test_range": "0:2"}, (2, 0, 2)),
        (5, {"train_range": "1:4"}, (3, 3, 3)),
        (150, {}, (150, 150, 150)),
        (200, {}, (100, 0, 0)),
    ],
)
def test_train_few_cases_reports_in_sample_counts(case_count, ranges, expected):
    train("run", save_cases(case_count) | ranges, steps=16, progress=False)
    assert train("run", steps=32, progress=False).steps == 32
    [score] = evaluate("run")
    assert (len(score.cases), score.seen["trained"], score.seen["validated"]) == expected


def test_train_one_case_lowers_its_cost(cli, caplog):
    progress = train("run", save_cases(1), steps=800, progress=False)
    assert "in-sample" in caplog.text
    assert progress.best["val_cost"] < 0.5 * progress.rows[0]["val_cost"]
    assert "trained on 1 of these cases" in cli("evaluate", "run")
