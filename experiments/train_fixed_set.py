"""Train on the 800 fixed training cases: python experiments/train_fixed_set.py [MINUTES]."""

import sys
from pathlib import Path

from burgers_rl import train

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 10
train("runs/fixed_set", Path(__file__).with_name("fixed_set.toml"), minutes=minutes)
