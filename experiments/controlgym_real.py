"""Drive the real controlgym package with our controllers, and time its env beside ours.

    pip install --no-deps --target controlgym-site controlgym==1.0.0
    PYTHONPATH=controlgym-site python experiments/controlgym_real.py TASK TARGET...

TASK is controlgym or controlgym-64. The package pins an old numpy, but runs on ours.
"""

import sys
import time

import controlgym
import numpy as np

from burgers_rl import BurgersEnv, Cases, Task, load_policy
from burgers_rl.reports.tables import as_markdown

task, names = Task.named(sys.argv[1]), sys.argv[2:]
goal = Cases.draw(task, 1).goal[0]
settings = {
    "n_state": task.domain.size,
    "target_state": goal.astype(float),
    "sensor_noise_cov": task.sensor_noise**2,
    "process_noise_cov": task.process_noise**2 * task.dt,
}


def play(policy):
    """The returns on seeds 0 to 19, and the seconds that one step of their env takes."""
    envs = [controlgym.make("burgers", **settings) for _ in range(20)]
    readings = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    returns, seconds = np.zeros(len(envs)), 0.0
    policy.reset()
    for step in range(task.step_count):  # 99, as its own scripts count
        actions = policy.predict([[*x, *goal, step / task.step_count] for x in readings])[0]
        started = time.perf_counter()
        steps = [env.step(action.astype(float)) for env, action in zip(envs, actions, strict=True)]
        seconds += time.perf_counter() - started
        readings, rewards, *_ = zip(*steps, strict=True)
        returns += rewards
    return returns, seconds / (len(envs) * task.step_count)


rows = []
for name in names:
    returns, theirs = play(load_policy(name, task=task))
    rows.append({"target": name, "return": returns.mean(), "sigma over seeds": returns.std(ddof=1)})
print(as_markdown(rows))

env = BurgersEnv(100, task=task, seed=0)
env.reset()
started = time.perf_counter()
for _ in range(task.step_count):
    env.step(np.zeros((100, task.action_size)))
ours = (time.perf_counter() - started) / (100 * task.step_count)
print(
    f"steps a second: theirs {1 / theirs:,.0f}, ours {1 / ours:,.0f} ({theirs / ours:,.0f} times)"
)
