"""The envs and the scoring follow Gymnasium's, stable-baselines3's and TorchRL's conventions."""

import json
import pickle
import re
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY_TASK
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from numba.core.event import trigger_event
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from burgers_rl import (
    BurgersEnv,
    BurgersFixedSetEnv,
    Cases,
    Domain,
    Task,
    UserError,
    compare,
    evaluate,
    load_policy,
)
from burgers_rl.envs.gym import BurgersGymEnv
from burgers_rl.reports.tables import summary

TASK = Task(**TINY_TASK)
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


def make_env(**keys):
    return gymnasium.make("Burgers-v2", **TINY_TASK | keys)


def make_vector_env(mode="vector_entry_point", **keys):
    return gymnasium.make_vec("Burgers-v2", 2, mode, **TINY_TASK | keys)


def make_model(env):
    return PPO("MlpPolicy", env, n_steps=4, batch_size=4, seed=0, policy_kwargs={"net_arch": [4]})


def collect_steps(env, seed, step_count=11):
    return [env.reset(seed=seed), *(env.step(np.ones((2, 8), "f4")) for _ in range(step_count))]


@pytest.mark.parametrize(("num_envs", "pass_count"), [(3, 1), (4, 1), (4, 3), (7, 2), (13, 1)])
def test_fixed_set_env_with_partial_batch_evaluates_each_case_equally(num_envs, pass_count):
    env = BurgersFixedSetEnv(None, range(10), num_envs, task=TASK)
    policy = load_policy("zero", task=TASK)
    returns, _ = evaluate_policy(policy, env, 10 * pass_count, return_episode_rewards=True)
    expected = np.repeat(-evaluate("zero", task=TASK, range="0:10")[0].per_case["cost"], pass_count)
    np.testing.assert_allclose(sorted(returns), sorted(expected), rtol=1e-4)


def test_manual_eval_callback_recipe_validates_on_all_cases():
    manual = (ROOT / "docs" / "environments.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    policy = load_policy("zero")
    callback = names["callback"]
    mean_return, _ = evaluate_policy(policy, callback.eval_env, callback.n_eval_episodes)
    assert np.isfinite(callback.last_mean_reward)
    assert -mean_return == pytest.approx(evaluate("zero", range="100:200")[0].cost, rel=1e-4)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["bare", "VecNormalize"])
def test_vec_monitor_around_normalising_env_reports_raw_returns(wrap):
    cases = Cases.draw(TASK, 3)
    env = VecMonitor(wrap(BurgersEnv(3, task=TASK, source=lambda count, rng: cases)), "monitor.csv")
    mean_return, _ = evaluate_policy(load_policy("zero", task=TASK), env, 3)
    env.close()
    expected = -evaluate("zero", data=cases)[0].cost
    assert mean_return == pytest.approx(expected, rel=1e-5)
    logged = np.loadtxt("monitor.csv", delimiter=",", skiprows=2)[:, 0]
    assert logged.mean() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "make", [lambda task: BurgersEnv(1, task=task), lambda task: BurgersGymEnv(task=task)]
)
def test_evaluate_model_reloaded_without_env_uses_training_task(make):
    task = Task.named("book")
    model = make_model(make(task))
    model.save("model")
    [expected] = evaluate(model, range="0:2")
    for reloaded in (PPO.load("model"), model.policy):
        [score] = evaluate(reloaded, range="0:2")
        assert (score.cases.task, score.cost) == (task, expected.cost)
    other_task = task.changed({"viscosity": 0.01})
    with pytest.raises(UserError, match="another task"):
        evaluate(PPO.load("model"), task=other_task, range="0:2")
    assert evaluate(PPO.load("model"), task=other_task, range="0:2", transfer=True)[0].transfer


def test_evaluate_model_with_legacy_spaces_needs_task_or_env():
    env, limit = BurgersEnv(1, task="book"), float(np.finfo(np.float32).max)
    model = make_model(env)
    [expected] = evaluate(model, range="0:2")
    model.observation_space = Box(-limit, limit, env.observation_space.shape)
    model.action_space = Box(env.action_space.low, env.action_space.high)
    model.save("model")
    assert evaluate(PPO.load("model"), task="book", range="0:2")[0].cost == expected.cost
    for new_env in (env, gymnasium.make("Burgers-v0")):
        assert evaluate(PPO.load("model", env=new_env), range="0:2")[0].cost == expected.cost
    with pytest.raises(UserError, match=r"pass task=\.\.\."):
        evaluate(PPO.load("model"), range="0:2")


def test_observation_space_is_unbounded_and_pickles_as_plain_box():
    space = make_env().observation_space
    assert not space.bounded_below.any()
    assert not space.bounded_above.any()
    with pytest.raises(ValueError, match="unbounded"):
        gymnasium.wrappers.RescaleObservation(make_env(), -1, 1)
    restored = pickle.loads(pickle.dumps(space))
    assert (type(restored), restored) == (Box, space)
    assert space != Box(-1, 1, space.shape)


class DelayAction(gymnasium.ActionWrapper):
    previous_action = np.zeros(8, np.float32)

    def action(self, action):
        action, self.previous_action = self.previous_action, action
        return action


def test_reports_on_wrapped_model_name_wrappers_and_qualify_ratio():
    model = make_model(gymnasium.wrappers.FlattenObservation(DelayAction(make_env())))
    cases = Cases.draw(TASK, 2)
    cases = Cases(cases.initial, cases.goal, best_cost=np.full(2, 0.01), task=TASK)
    wrapped, plain = scores = evaluate(model, "zero", data=cases)
    assert "behind DelayAction, FlattenObservation" in summary(scores).splitlines()[1]
    assert wrapped.to_dict()["wrappers"] == ["DelayAction", "FlattenObservation"]
    assert "behind" not in summary([plain])
    compare(model, data=cases, out="report")
    assert "behind DelayAction" in Path("report/table.csv").read_text()
    for text in (summary(scores), Path("report/table.tex").read_text()):
        assert "best-known costs of the task without wrappers" in text


def test_evaluate_refine_on_refined_task_multiplies_resolution():
    cases = Cases.draw(TASK.changed({"refine": 4}), 2)
    [score] = evaluate("zero", data=cases, refine=2)
    [expected] = evaluate("zero", data=cases, overrides={"refine": 8})
    np.testing.assert_array_equal(score.per_case["refined_cost"], expected.per_case["cost"])
    with pytest.raises(UserError, match="refine must be an integer"):
        evaluate("zero", data=cases, refine=0.5)


def test_evaluate_seconds_exclude_compilation(monkeypatch):
    cases, clock = Cases.draw(TASK, 1), [0.0]

    def control(obs):
        clock[0] += 1
        with trigger_event("numba:compiler_lock"):
            clock[0] += 100
        return np.zeros((1, 8))

    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    assert evaluate(control, data=cases)[0].seconds == pytest.approx(TASK.step_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_evaluate_torch_module_scores_in_evaluation_mode(dtype):
    layers = torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(24, 8)
    module, cases = torch.nn.Sequential(*layers).to(dtype), Cases.draw(TASK, 3)
    [score] = evaluate(module, data=cases)
    assert all(layer.training for layer in layers)
    [expected] = evaluate(lambda obs: module.eval()(torch.tensor(obs, dtype=dtype)), data=cases)
    assert score.cost == expected.cost


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("keys", [{}, {"viscosity": (0.001, 0.01), "max_episode_steps": 3}])
def test_vector_env_with_seed_list_matches_sync_vector_env(mode, keys):
    mode_keys = {} if mode is AutoresetMode.NEXT_STEP else {"autoreset_mode": mode}
    native = make_vector_env(**mode_keys, **keys)
    sync = make_vector_env("sync", vector_kwargs={"autoreset_mode": mode}, **keys)
    for seeds in ([7, 3], [None, 7]):
        for actual, expected in zip(
            *(collect_steps(x, seeds) for x in (native, sync)), strict=True
        ):
            assert actual[-1].keys() == expected[-1].keys()
            for values, expected_values in zip(actual[:-1], expected[:-1], strict=True):
                np.testing.assert_allclose(values, expected_values, rtol=1e-4, atol=1e-5)
            if "final_obs" in expected[-1]:
                final = (np.stack(step[-1]["final_obs"]) for step in (actual, expected))
                np.testing.assert_allclose(*final, atol=1e-5)
    np.testing.assert_equal(native.reset(seed=1), make_vector_env(**keys).reset(seed=1))


def test_vector_env_with_unsupported_arguments_raises_user_error():
    with pytest.raises(UserError, match="3 entries for num_envs=2"):
        make_vector_env().reset(seed=[1, 2, 3])
    with pytest.raises(UserError, match="vectorization_mode='sync'"):
        make_vector_env(process_noise=0.1).reset(seed=[1, 2])
    with pytest.raises(UserError, match="autoreset is disabled"):
        collect_steps(make_vector_env(autoreset_mode="Disabled"), 0, 5)


@pytest.mark.parametrize("make", [make_env, make_vector_env])
def test_np_random_assigned_or_restored_determines_next_episodes(make):
    env = make(sensor_noise=0.1)
    expected = [env.reset(seed=3)[0], env.reset()[0]]
    env.np_random = np.random.default_rng(3)
    np.testing.assert_equal([env.reset()[0], env.reset()[0]], expected)
    env.np_random.bit_generator.state = np.random.default_rng(3).bit_generator.state
    np.testing.assert_equal([env.reset()[0], env.reset()[0]], expected)


def test_burgers_env_without_seed_follows_set_random_seed():
    observations = []
    for seed in (0, 0, 1):
        set_random_seed(seed)
        observations.append(BurgersEnv(2, task=TASK).reset())
    assert np.array_equal(observations[0], observations[1])
    assert not np.array_equal(observations[0], observations[2])


def test_burgers_env_seed_returns_seeds_that_reproduce_each_env():
    env = BurgersEnv(2, task=TASK)
    seeds, observations = env.seed(), env.reset()
    for index, seed in enumerate(seeds):
        assert np.array_equal(
            BurgersEnv(2, task=TASK, seed=seed).reset()[index], observations[index]
        )


@pytest.mark.parametrize("options", [{"viscosity": 0.01}, {"case_id": -1}, {"case_id": 0.5}])
def test_reset_with_invalid_option_raises_user_error(options):
    with pytest.raises(UserError, match=f"reset option '{next(iter(options))}': it"):
        make_env().reset(options=options)


@pytest.mark.parametrize("name", ["Burgers-v0", "BurgersFine-v2"])
@pytest.mark.parametrize(
    "keys", [{"task": TASK}, {"domain": Domain((8,))}, {"step_count": np.int64(3)}]
)
def test_env_spec_with_object_arguments_round_trips_through_json(name, keys):
    env = gymnasium.make(name, **keys)
    text = env.spec.to_json()
    assert json.loads(text)["id"] == name
    assert gymnasium.make(EnvSpec.from_json(text)).unwrapped.task == env.unwrapped.task


def test_make_with_unknown_keyword_raises_type_error_with_suggestion():
    with pytest.raises(TypeError, match="did you mean 'viscosity'") as caught:
        make_env(viscocity=0.01)
    assert isinstance(caught.value, UserError)


def test_torchrl_gym_env_and_wrapper_reproduce_gymnasium_episodes():
    from torchrl.envs import GymEnv, GymWrapper
    from torchrl.envs.utils import check_env_specs

    env, reference = GymEnv("Burgers-v2", **TINY_TASK), make_env()
    check_env_specs(env)
    env.set_seed(0)
    steps = env.rollout(9)
    reference.reset(seed=0)  # `set_seed` resets once
    reference.reset()
    expected = [reference.step(action)[1] for action in steps["action"].numpy()]
    np.testing.assert_allclose(steps["next", "reward"].flatten(), expected, rtol=1e-5)
    assert GymEnv("Burgers-v2", frame_skip=2, **TINY_TASK).rollout(9).shape == (2,)
    for mode in ("Disabled", "SameStep"):
        batched = GymWrapper(make_vector_env(autoreset_mode=mode))
        steps = batched.rollout(8, break_when_any_done=False)
        assert steps["next", "terminated"][0].flatten().tolist() == [False, False, False, True] * 2
        assert steps["next", "observation"][0, :, 0, 2].tolist() == [0.25, 0.5, 0.75, 1] * 2
