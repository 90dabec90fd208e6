import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, TINY

from burgers_rl import ExperimentFolder

sys.path.insert(0, str(ROOT / "experiments"))
from scaling import on_loopback

WORKER = """
import json, pathlib, psutil, sys, torch
from burgers_rl.api.training import build_trainer
from burgers_rl.experiment import process
with process.joined_workers("cpu"):
    sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
    assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}, sockets
    for algo in ("ppo", "diffphys"):
        keys = json.loads(sys.argv[1]) | ({"batch_size": 16} if algo == "ppo" else {})
        for steps in (64, 1600):
            trainer = build_trainer(algo, keys | {"algo": algo, "steps": steps})
            drawn, draw = [], trainer.data.draw
            spy = lambda n, rng: drawn.append(draw(n, rng)) or drawn[-1]
            object.__setattr__(trainer.learner.setup, "draw", spy)
            trainer.train()
        weights = torch.cat([p.flatten() for p in trainer.learner.actor.parameters()]).tolist()
        if algo == "ppo":  # each worker trains one network, and must get the other
            learner = trainer.learner
            weights += [p.tolist() for p in learner.critic.parameters()]
            for optimiser in (learner.actor_optimiser, learner.critic_optimiser):
                assert optimiser.steps == trainer.progress.rollouts * 2, optimiser.steps
                weights += [optimiser.norm, optimiser.square.tolist()]
                weights += [x.tolist() for frame in optimiser.frames for x in frame]
        with open(f"{algo}{trainer.rank}.json", "w") as file:
            json.dump({"weights": weights, "cases": drawn[0].fingerprints().tolist()}, file)
threads = [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), threads
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
def test_two_workers_share_the_cases_and_stay_in_step_across_a_resume():
    Path("worker.py").write_text(WORKER)
    command, env = on_loopback(2, ".")
    keys = json.dumps(TINY | {"n_envs": 8, "validate_every": 800})
    subprocess.run([*command, "worker.py", keys], env=env, check=True, timeout=180)
    for algo, cases_each in (("ppo", 2), ("diffphys", 4)):
        first, second = (json.loads(Path(f"{algo}{k}.json").read_text()) for k in (0, 1))
        assert first["weights"] == second["weights"]
        assert len({*first["cases"], *second["cases"]}) == 2 * cases_each
        rows = ExperimentFolder(algo).rows()
        assert [row["steps"] for row in rows] == [0, 64, 800, 1600]
        assert rows[-1]["val_cost"] < rows[0]["val_cost"]
