"""Remake figures/ and the book's tables in docs/results.md.

The runs take ten minutes of one core, and are kept in runs/book for the next call.
"""

import contextlib
from pathlib import Path

from burgers_rl import ExperimentFolder, Task, compare, evaluate, render, train
from burgers_rl.api.evaluation import with_best_costs
from burgers_rl.reports.tables import as_markdown
from burgers_rl.task import sets

HERE = Path(__file__).absolute().parent
FIGURES, RUNS = HERE.parent / "figures", Path("runs/book")
BUDGETS = [("ppo", 1), ("diffphys", 1)]
SHIFTS = {
    "amplitudes x 1.5": {"amplitude": 1.5},
    "three bumps": {"bumps": 3},
    "viscosity / 2": {"viscosity": 0.0015},
    "viscosity x 2": {"viscosity": 0.006},
}

RUNS.mkdir(parents=True, exist_ok=True)
with contextlib.chdir(RUNS):  # for short names in the pictures
    seeds = {(algo, m): [f"{algo}-{m}min-seed{k}" for k in range(3)] for algo, m in BUDGETS}
    for (algo, minutes), names in seeds.items():
        for seed, name in enumerate(names):
            train(name, task="book", algo=algo, minutes=minutes, seed=seed)
    train("paper", HERE / "paper.toml", minutes=1)
    train("untrained", task="book", steps=0)

    rows = []
    for names in [*seeds.values(), ["paper"], ["untrained"]]:
        scores = [score.to_dict() for score in evaluate(*names)]
        state = ExperimentFolder(names[0]).state()
        row = {"run": names[0].removesuffix("-seed0"), "steps": state["steps"]}
        for label, key in (("cost ratio", "cost_ratio"), ("p95 excess", "excess_p95")):
            row[label] = ", ".join(f"{score[key]:.3f}" for score in scores)
        rows.append(row | {"overhead": f"{state['overhead'] / (state['seconds'] or 1):.1%}"})
    print(as_markdown(rows), end="\n\n")

    best, rows = seeds["ppo", 1] + seeds["diffphys", 1], []
    for label, change in SHIFTS.items():
        cases = with_best_costs(sets.builtin(Task(task="book", **change), sets.TEST_RANGE))
        ratios = [s.cost_ratio for s in evaluate(*best, "nudging", data=cases, transfer=True)]
        medians = {"ppo": sorted(ratios[:3])[1], "diffphys": sorted(ratios[3:6])[1]}
        rows.append({"cases": label, **medians, "nudging": ratios[6]})
    print(as_markdown(rows))

    render("pretrained", case=3, out=FIGURES / "control.gif", force=True)
    learners = [f"{algo}={algo}-{minutes}min-seed*" for algo, minutes in BUDGETS]
    others = ["optimal", "mpc", "nudging", "ground-truth", "stock PPO=paper", "zero"]
    compare(*learners, *others, out=FIGURES / "comparison", force=True)
