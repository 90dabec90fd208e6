"""Whatever a user brings is scored as it really behaves, or is refused."""

import copy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY, TINY_TASK
from gymnasium import wrappers
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from burgers_rl import BurgersEnv, BurgersFixedSetEnv, Cases, Task, UserError, evaluate, load_policy
from burgers_rl import train as train_run
from burgers_rl.envs.gym import BurgersGymEnv
from burgers_rl.rollouts import as_controller, rollout
from burgers_rl.targets.lookup import BUILT_IN

SMALL = Task.from_dict(TINY_TASK)
CASES = Cases.draw(SMALL, 3)


class Repeat(gymnasium.Wrapper):
    def step(self, action):
        first = self.env.step(action)[1]
        obs, reward, *rest = self.env.step(action)
        return obs, first + reward, *rest


class Doubling(BurgersGymEnv):
    def step(self, action):
        return super().step(2 * action)


def single(*layers, base=BurgersGymEnv, task=SMALL):
    env = base(task=task)
    for layer in layers:
        env = layer(env)
    return DummyVecEnv([lambda: Monitor(env, "monitor.csv")])


rescaled = partial(wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1))
STACKS = {
    "bare": single,
    "rescaled": lambda: single(rescaled),
    "flat frames": lambda: single(
        partial(wrappers.FrameStackObservation, stack_size=2), wrappers.FlattenObservation
    ),
    "normalised": lambda: single(wrappers.NormalizeReward, wrappers.NormalizeObservation),
    "dict": lambda: single(
        partial(wrappers.TimeLimit, max_episode_steps=4),
        partial(wrappers.TimeAwareObservation, flatten=False),
    ),
    "repeated": lambda: single(Repeat),
    "subclass": lambda: single(base=Doubling),
    "vec": lambda: VecFrameStack(VecNormalize(BurgersEnv(2, task=SMALL, seed=0)), 2),
}


def trained(env, kind=PPO):
    policy = "MlpLstmPolicy" if kind is RecurrentPPO else "MlpPolicy"
    policy = "MultiInputPolicy" if env.observation_space.shape is None else policy
    sizes = {"net_arch": [8]} | ({"lstm_hidden_size": 8} if kind is RecurrentPPO else {})
    model = kind(policy, env, n_steps=6, batch_size=6, n_epochs=1, seed=0, policy_kwargs=sizes)
    model.learn(6)
    with torch.no_grad():
        model.policy.action_net.weight *= 100  # so that what it sees matters
    return model


def by_its_own_env(model):
    """Each case's cost as stable-baselines3 plays it, in the very env that the model has."""
    env, costs = model.get_env(), []
    if isinstance(env, DummyVecEnv):
        env.env_method("set_wrapper_attr", "update_running_mean", False)
    else:
        model.get_vec_normalize_env().training = False
    for initial, goal in zip(CASES.initial, CASES.goal, strict=True):
        env.set_options({"initial": initial, "goal": goal})
        paid = []
        base = env.unwrapped.envs[0].unwrapped if isinstance(env, DummyVecEnv) else env.unwrapped
        step = base._batch.step
        with pytest.MonkeyPatch.context() as patch:
            note = lambda result, paid=paid: paid.append(result[1][0]) or result  # noqa: E731
            patch.setattr(base._batch, "step", lambda a, step=step, note=note: note(step(a)))
            evaluate_policy(model, env, env.num_envs)
        costs.append(-sum(paid))
    return costs


@pytest.mark.parametrize(
    ("stack", "kind"),
    [*((name, PPO) for name in STACKS), ("bare", RecurrentPPO), ("vec", RecurrentPPO)],
)
def test_a_model_is_scored_as_it_was_trained(stack, kind):
    model = trained(STACKS[stack](), kind)
    [score] = evaluate(model, data=CASES)
    assert not score.privileged
    np.testing.assert_allclose(score.per_case["cost"], by_its_own_env(model), rtol=1e-4)


def test_scoring_leaves_the_models_env_alone():
    model = trained(STACKS["vec"]())
    normaliser = model.get_vec_normalize_env()
    before = copy.deepcopy(vars(normaliser.obs_rms)), normaliser.unwrapped._batch.episode.step_index
    evaluate(model, data=CASES)
    np.testing.assert_equal(vars(normaliser.obs_rms), before[0])
    assert normaliser.training
    assert normaliser.unwrapped._batch.episode.step_index == before[1]


def test_a_model_is_scored_on_its_envs_task_with_the_usual_noise():
    noisy = SMALL.changed({"sensor_noise": 0.1, "process_noise": 0.1})
    model = trained(single(gymnasium.Wrapper, task=noisy))
    plain = lambda obs: model.predict(obs, deterministic=True)[0]  # noqa: E731
    wrapped, bare = evaluate(model, plain, range="0:3")
    assert wrapped.cases.task == noisy
    assert wrapped.cost == pytest.approx(bare.cost, rel=1e-5)
    with pytest.raises(UserError, match="another task"):
        evaluate(model, config=SMALL)
    with pytest.raises(UserError, match="another task"):
        rollout(SMALL, CASES, model)


@pytest.mark.parametrize("stack", ["rescaled", "flat frames", "normalised"])
def test_a_reloaded_model_needs_its_wrappers(stack):
    model = trained(STACKS[stack]())
    model.save("model")
    with pytest.raises(UserError, match="env=..."):
        evaluate(PPO.load("model"), data=CASES)
    again, first = evaluate(PPO.load("model", env=model.get_env()), model, data=CASES)
    assert again.cost == first.cost


def test_a_reloaded_model_shows_whether_its_observations_were_normalised():
    trained(VecNormalize(BurgersEnv(2, task=SMALL))).save("normalised")
    with pytest.raises(UserError, match="behind wrappers"):
        evaluate(PPO.load("normalised"), data=CASES)
    model = SAC("MlpPolicy", BurgersEnv(2, task=SMALL), buffer_size=9).learn(6)
    model.save("bare")
    assert len({s.cost for s in evaluate(SAC.load("bare"), model, model.policy, data=CASES)}) == 1


def test_an_env_that_cannot_be_followed_is_refused():
    with pytest.raises(UserError, match="does not play the task's 4 steps"):
        evaluate(trained(single(partial(wrappers.TimeLimit, max_episode_steps=2))), data=CASES)
    with pytest.raises(UserError, match="PendulumEnv"):
        evaluate(trained(gymnasium.make("Pendulum-v1")), data=CASES)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_envs_in_other_processes():
    def remote(wrap):
        make = partial(gymnasium.make, "burgers_rl.envs:Burgers-v2", task=SMALL)
        return SubprocVecEnv([lambda: wrap(make())], start_method="fork")

    model = trained(env := VecNormalize(remote(Monitor)))
    env.training = False
    plain = lambda obs: model.predict(env.normalize_obs(obs), deterministic=True)[0]  # noqa: E731
    ours, expected = evaluate(model, plain, range="0:3")
    env.close()
    assert ours.cost == pytest.approx(expected.cost, rel=1e-5)
    with pytest.raises(UserError, match="RescaleAction lives in other processes"):
        evaluate(trained(env := remote(rescaled)), data=CASES)
    env.close()


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", [*BUILT_IN, "run"])
def test_evaluate_policy_gives_every_targets_cost_or_one_message(name):
    task = Task() if name == "pretrained" else SMALL
    if name == "run":
        train_run("run", TINY, steps=0, progress=False)
    policy = load_policy(name, task=task)
    env = VecMonitor(BurgersFixedSetEnv(None, range(6), num_envs=2, task=task))
    if name in ("optimal", "ground-truth"):
        with pytest.raises(UserError, match="needs the cases themselves"):
            evaluate_policy(policy, env, 4)
        return
    [score] = evaluate(name, config=task, range="0:4")
    with torch.inference_mode():
        first = evaluate_policy(policy, env, 4)[0]
    assert evaluate_policy(policy, env, 4)[0] == first == pytest.approx(-score.cost, rel=1e-3)


class Counting:
    def reset(self):
        self.calls = 0

    def __call__(self, obs):
        self.calls += 1
        return np.full((len(obs), 8), self.calls)


def test_predict_keeps_memory_until_episodes_start():
    policy, obs = as_controller(Counting(), SMALL), BurgersEnv(2, task=SMALL).reset()
    starts = [[True, True], [False, False], None, [True, True]]
    assert [policy.predict(obs, episode_start=x)[0][0, 0] for x in starts] == [1, 2, 3, 1]
    with pytest.raises(UserError, match="start together"):
        policy.predict(obs, episode_start=np.array([True, False]))
    with pytest.raises(UserError, match="state must be None"):
        policy.predict(obs, state=(obs,))


def test_other_programs_files_are_named_for_what_they_are(cli):
    import safetensors.torch

    trained(single()).save("model.zip")
    torch.save({}, "weights.pt")
    safetensors.torch.save_file({"w": torch.zeros(1)}, "theirs.safetensors")
    CASES.save("cases.npz")
    causes = {"model.zip": "stable-baselines3 model", "weights.pt": "torch"}
    causes |= {"theirs.safetensors": "another program's", "cases.npz": "--data"}
    for name, cause in causes.items():
        error = cli("evaluate", Path(name), status=2)
        assert cause in error
        assert "damaged" not in error
