"""What each ingredient is worth on the default task: validation ratios after 20 seconds without.

Arguments, if any, pick the rows whose description holds them.
"""

import contextlib
import sys
import tempfile
from unittest.mock import patch

from burgers_rl import train
from burgers_rl.learners import twins
from burgers_rl.networks import features
from burgers_rl.reports.tables import as_markdown

NOTHING = contextlib.nullcontext()
SHALLOW = {"network": "unet", "symmetric": True}
NO_DIFFERENCES = patch.object(features, "neighbours", lambda u, *_: (u, u))


def own_noise(self, inner, sigma, twins, start=twins.Exploring.__init__):
    start(self, inner, sigma, twins=False)


TRIALS = [
    ("ppo", "as shipped", {}, NOTHING),
    ("ppo", "no symmetry", {"symmetric": False}, NOTHING),
    ("ppo", "Adam for SOAP", {"optimiser": "adam"}, NOTHING),
    ("ppo", "the scalar reward alone: no credit by cell", {"local_credit": False}, NOTHING),
    ("ppo", "no twin term in the value loss", {"twin_value_weight": 0}, NOTHING),
    (
        "ppo",
        "twins with independent noise",
        {},
        patch.object(twins.Exploring, "__init__", own_noise),
    ),
    ("ppo", "the shallow U-Net", SHALLOW, NOTHING),
    ("diffphys", "as shipped", {}, NOTHING),
    ("diffphys", "no symmetry", {"symmetric": False}, NOTHING),
    ("diffphys", "the shallow U-Net", SHALLOW, NOTHING),
    ("diffphys", "Adam for SOAP", {"optimiser": "adam", "learning_rate": 1e-2}, NOTHING),
    ("diffphys", "no neighbour differences in the skip", {}, NO_DIFFERENCES),
]

rows = []
for algo, change, settings, removal in TRIALS:
    if not all(word in change for word in sys.argv[1:]):
        continue
    with tempfile.TemporaryDirectory() as run, removal:
        log = train(run, settings, algo=algo, minutes=1 / 3).rows
    ratios = [row["val_cost_ratio"] for row in log]
    worst = max(ratios[len(ratios) // 4 :])
    rows.append({"learner": algo, "change": change, "final": ratios[-1], "worst after 25%": worst})
print(as_markdown(rows))
