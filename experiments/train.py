"""Train from a config: python experiments/train.py [CONFIG.toml] [MINUTES]. Repeat it to resume."""

import sys
from pathlib import Path

from burgers_rl import train

config = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("ppo.toml")
minutes = float(sys.argv[2]) if len(sys.argv) > 2 else 10
train(Path("runs", config.stem), config, minutes=minutes)
