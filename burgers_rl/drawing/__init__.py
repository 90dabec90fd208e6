"""Trajectories as frames, GIFs and a live window. Importing this loads matplotlib."""

from burgers_rl.drawing.output import Window, gif_bytes, is_our_picture, save_gif, save_still
from burgers_rl.drawing.scene import Scene, Track
from burgers_rl.drawing.stage import Stage

__all__ = [
    "Scene",
    "Stage",
    "Track",
    "Window",
    "gif_bytes",
    "is_our_picture",
    "save_gif",
    "save_still",
]
