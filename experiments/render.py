"""Write a GIF and a still of a run: python experiments/render.py [RUN]."""

import sys
from pathlib import Path

from burgers_rl import render

run = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/ppo")
for ending in ("gif", "png"):
    render(run, out=run / f"case0.{ending}")
