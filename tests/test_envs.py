import copy
import pickle
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY_TASK, run_python, skip_without
from gymnasium.utils.env_checker import check_env as check_gymnasium
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env as check_sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from burgers_rl import (
    BurgersEnv,
    BurgersFixedSetEnv,
    Domain,
    Task,
    UserError,
    envs,
    evaluate,
    load_policy,
)
from burgers_rl.task import sets


def episode(env, force=0.25):
    actions = np.full((env.num_envs, *env.action_space.shape), force, np.float32)
    return [env.step(actions) for _ in range(env.task.step_count)]


@pytest.mark.parametrize(
    "make", [BurgersEnv, lambda n: BurgersFixedSetEnv(None, range(200, 210), n)]
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_stock_ppo_and_wrappers_accept_it(make):
    model = PPO("MlpPolicy", VecNormalize(VecMonitor(make(2))), n_steps=32, n_epochs=1, seed=0)
    model.learn(128)
    assert [info["l"] for info in model.ep_info_buffer] == [32] * 4


def test_an_episode_adds_up_to_the_evaluated_cost():
    env = BurgersFixedSetEnv(None, range(3))
    env.reset()
    steps = episode(env)
    [score] = evaluate(lambda obs: np.full((3, 32), 0.25), range="0:3", keep=True)
    for key, name, sign in (("rew_unnormalized", "cost", -1), ("forces", "forces", 1)):
        total = np.sum([[info[key] for info in infos] for *_, infos in steps], axis=0)
        np.testing.assert_allclose(sign * total, score.per_case[name], rtol=1e-5)
    assert [dones.all() for _, _, dones, _ in steps] == [False] * 31 + [True]
    obs, _, _, infos = steps[-1]
    assert not obs[..., 2].any()
    assert (infos[1]["terminal_observation"][:, 2] == 1).all()
    assert not infos[1].get("TimeLimit.truncated")
    np.testing.assert_allclose(
        infos[1]["terminal_observation"][:, 0], score.states[1, -1], atol=1e-6
    )


def test_rewards_are_normalised_by_statistics_that_evaluation_leaves_alone():
    env = BurgersEnv(4, seed=0)
    env.reset()
    steps, rms = episode(env), env.reward_rms
    raw = np.array([[info["rew_unnormalized"] for info in infos] for *_, infos in steps])
    assert rms.mean == pytest.approx(raw.mean(), rel=1e-5)
    np.testing.assert_allclose(steps[-1][1], (raw[-1] - rms.mean) / np.sqrt(rms.var), rtol=1e-4)
    fixed, count = BurgersFixedSetEnv(None, range(2), reward_rms=rms), rms.count
    fixed.reset()
    episode(fixed)
    assert rms.count == count
    late = BurgersFixedSetEnv(None, range(2))
    late.set_attr("reward_rms", rms)
    np.testing.assert_equal(*[(env.reset(), episode(env)[-1][1]) for env in (fixed, late)])


def test_seeding():
    first = [BurgersEnv(3, seed=seed).reset() for seed in (1, 1, 2, None, None)]
    assert np.array_equal(first[0], first[1])
    assert len({row.tobytes() for obs in first[1:] for row in obs}) == 12
    env = BurgersEnv(3, seed=7)
    assert not np.array_equal(env.reset(), env.reset())
    env.seed(1)
    assert np.array_equal(env.reset(), first[0])


def test_the_fixed_set_goes_round_without_repeating_its_first_batch():
    env = BurgersFixedSetEnv(None, range(10, 15), num_envs=2)
    seen = [env.reset(), episode(env)[-1][0], episode(env)[-1][0]]
    expected = sets.builtin(Task(), range(10, 15)).initial[[0, 1, 2, 3, 0, 4]]
    np.testing.assert_array_equal(np.concatenate(seen)[..., 0], expected)


def test_arrays_are_neither_shared_nor_changed():
    env, twin = BurgersEnv(2, seed=0), BurgersEnv(2, seed=0)
    env.reset()[:] = 9
    twin.reset()
    actions = np.full((2, 32), 100, np.float32)
    first = env.step(actions)[0]
    kept = first.copy()
    env.step(actions)
    assert np.array_equal(first, kept)
    assert np.array_equal(first, twin.step(actions)[0])
    assert (actions == 100).all()


@pytest.mark.needs("phi")
def test_the_phiflow_backend_gives_the_same_episode():
    ends = []
    for backend in ("torch", "phiflow"):
        env = BurgersEnv(2, step_count=4, seed=0, task="book", backend=backend)
        env.reset()
        ends.append(episode(env)[-1][3][0]["terminal_observation"])
    np.testing.assert_allclose(*ends, atol=2e-5)


def test_a_bad_action_changes_nothing():
    env = BurgersEnv(3, reward_rms=(rms := RunningMeanStd()), seed=0)
    env.reset()
    actions = np.zeros((3, 32))
    env.step(actions)
    before = dict(vars(rms))
    with pytest.raises(UserError, match="non-finite action in case 2 at step 1"):
        env.step(np.where(np.arange(3)[:, None] == 2, np.nan, actions))
    with pytest.raises(UserError, match=r"expected \(3, 32\)"):
        env.step(actions.T)
    assert vars(rms) == before
    assert env.step(actions)[0][0, 0, 2] == 2 / 32


def test_limits_and_unstable_grids_are_refused():
    with pytest.raises(UserError, match="num_envs"):
        BurgersEnv(10**9)
    with pytest.raises(UserError, match="diffusion_substeps to 3"):
        BurgersEnv(1, domain=Domain((128,)), diffusion_substeps=1, task="book")


def test_render_shows_where_the_episode_ended():
    env = BurgersEnv(2, seed=0, exp_name="try", **TINY_TASK)
    env.reset()
    assert env.render("rgb_array").shape == (500, 720, 3)
    for _ in range(2):
        for _ in range(4):
            infos = env.step(np.zeros((2, 8)))[3]
            path = env.render("gif")
    assert path == Path("renders/try/episode_001.gif")
    with Image.open(path) as gif:
        assert gif.n_frames == 5
    assert env.render("png").name == "episode_001_step_004.png"
    [line] = [
        x for x in env._viewers[0]._stage.figure.axes[0].lines if x.get_label() == "controlled"
    ]
    np.testing.assert_array_equal(line.get_ydata(), infos[0]["terminal_observation"][:, 0])


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", envs.IDS)
def test_gymnasium_and_sb3_checkers_pass(name):
    env = gymnasium.make(name, step_count=3, render_mode="rgb_array").unwrapped
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # Advice that cannot apply: forces are in physical units, and fields are no images.
        warnings.filterwarnings("ignore", ".*observation space m..imum value is -?infinity")
        warnings.filterwarnings("ignore", "(?s).*(symmetric and normalized|unconventional|image)")
        check_gymnasium(env)
        check_sb3(env)
    assert env.observation_space.shape == env.task.observation_shape


def test_the_vector_env_is_batched_and_resets_on_the_next_step():
    env = gymnasium.make_vec("burgers_rl.envs:Burgers-v2", num_envs=3, step_count=2)
    assert type(env).__name__ == "BurgersVectorEnv"
    first, _ = env.reset(seed=0)
    assert np.array_equal(first, env.reset(seed=0)[0])
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    steps = [env.step(env.action_space.sample()) for _ in range(3)]
    assert all(obs in env.observation_space for obs, *_ in steps)
    assert [s[2].all() for s in steps] == [False, True, False]
    assert not any(s[3].any() for s in steps)
    np.testing.assert_allclose(steps[1][4]["episode"]["r"], steps[0][1] + steps[1][1], rtol=1e-6)
    assert not steps[2][1].any()
    assert not steps[2][0][..., 2].any()


FACES = {
    "vec": lambda **keys: BurgersEnv(2, seed=0, **keys),
    "fixed": lambda **keys: BurgersFixedSetEnv(None, range(2), **keys),
    "gym": lambda **keys: gymnasium.make("Burgers-v2", render_mode="rgb_array", **keys),
    "vector": lambda **keys: gymnasium.make_vec("Burgers-v2", 2, **keys),
}
every_face = pytest.mark.parametrize("face", FACES)


def start(env, options=None):
    if isinstance(env, BurgersEnv):
        env.set_options(options)
        return env.reset()
    return env.reset(seed=0, options=options)[0]


def push(env):
    rows = (2,) if isinstance(env, BurgersEnv) else ()
    return env.step(np.full((*rows, *env.action_space.shape), 0.3, np.float32))[:2]


@pytest.mark.filterwarnings("error")
def test_sb3_reads_raw_returns_from_an_env_that_normalises():
    cases, zero = sets.builtin(Task(), range(3)), load_policy("zero")
    env = BurgersEnv(3, source=lambda count, rng: cases)
    returns, lengths = evaluate_policy(zero, VecNormalize(env), 3, return_episode_rewards=True)
    [score] = evaluate(zero, data=cases)
    np.testing.assert_allclose(returns, -score.per_case["cost"], rtol=1e-5)
    assert lengths == [32] * 3


@pytest.mark.filterwarnings("ignore:Training and eval env")
def test_eval_callback_meets_the_same_cases_and_noise_each_time():
    keys = TINY_TASK | {"process_noise": 0.1}
    callback = EvalCallback(BurgersFixedSetEnv(None, range(9), 1, **keys), eval_freq=4, verbose=0)
    model = PPO("MlpPolicy", BurgersEnv(1, **keys), learning_rate=0, n_steps=8, batch_size=8)
    model.learn(8, callback)
    [score] = evaluate(model, range="0:5")
    assert callback.best_mean_reward == callback.last_mean_reward == pytest.approx(-score.cost)


@every_face
def test_a_task_key_can_be_read_and_cannot_be_set(face):
    env = FACES[face](viscosity=0.01)
    put = env.set_wrapper_attr if face == "gym" else env.set_attr
    for key in ("task", "domain", *Task.config_keys()):
        with pytest.raises(UserError, match=f"{key} is fixed"):
            put(key, getattr(env.unwrapped, key))
    assert env.unwrapped.viscosity == 0.01


def test_attributes_and_methods_apply_to_all_envs_or_are_refused():
    env = VecNormalize(BurgersEnv(2, **TINY_TASK))
    assert env.get_attr("dt") == env.env_method("get_wrapper_attr", "dt") == [0.1, 0.1]
    env.set_attr("normalize_reward", False)
    assert not env.unwrapped.normalize_reward
    for cause, attempt in {
        "did you mean 'viscosity'": lambda: env.set_attr("viscocity", 1),
        "update_rms applies to all": lambda: env.set_attr("update_rms", False, indices=0),
        "seed applies to all": lambda: env.env_method("seed", 1, indices=[1]),
        "dt is fixed": lambda: env.env_method("set_wrapper_attr", "dt", 1),
        "num_envs is fixed": lambda: env.set_attr("num_envs", 1),
        "did you mean 'dt'": lambda: FACES["vector"]().set_attr("dtt", 1),
        "one value for all": lambda: FACES["vector"]().set_attr("max_episode_steps", [1, 2]),
        "render mode": lambda: BurgersEnv(1, render_mode="film"),
    }.items():
        with pytest.raises(UserError, match=cause):
            attempt()


@every_face
def test_reset_options_take_effect_or_are_refused(face):
    env, x = FACES[face](**TINY_TASK), np.linspace(0, 1, 8, dtype=np.float32)
    obs = start(env, {"initial": x, "goal": list(-x)})
    assert (obs[..., 0] == x).all()
    assert (obs[..., 1] == -x).all()
    assert (start(env)[..., 0] != x).any()
    for options in ({"gaol": x}, {"goal": x[:5]}, {"goal": x * np.nan}, {"goal": [x] * 3}):
        with pytest.raises(UserError, match="'goal'"):
            start(env, options)


@every_face
def test_tasks_by_name_and_by_backend(face):
    assert FACES[face]().unwrapped.task == Task()
    assert FACES[face](backend="phiflow").unwrapped.task == Task.named("book")
    env = FACES[face](task="sensors", step_count=2).unwrapped
    assert env.task == Task.named("sensors").changed({"step_count": 2})
    assert not start(env, {"goal": np.zeros(env.task.field_shape)})[..., -env.cells[0] :].any()
    assert np.isfinite(push(env)[1]).all()


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("name", "keys", "task"),
    [
        ("Burgers-v0", {}, {"task": "book"}),
        ("Burgers-v0", {"dt": 0.01}, {"task": "book", "dt": 0.01, "max_force": 64}),
        ("Burgers-v0", {"task": "default"}, {"scheme": "conservative"}),
        ("BurgersFine-v0", {}, {"task": "book", "cells": 128, "diffusion_substeps": 4}),
        ("Burgers2D-v0", {}, {"task": "book", "cells": (32, 32)}),
        ("Burgers-v1", {}, {"scheme": "conservative"}),
        ("Burgers-v1", {"task": "sparse"}, {"task": "sparse", "scheme": "conservative"}),
        ("Burgers-v1", {"task": "2d"}, {"cells": (32, 32), "scheme": "conservative"}),
        ("Burgers-v1", {"task": "book"}, {"task": "book"}),
        ("Burgers-v1", {"task": Task()}, {}),
        ("BurgersFine-v1", {}, {"task": "fine", "scheme": "conservative"}),
        ("Burgers2D-v1", {}, {"cells": (32, 32), "scheme": "conservative"}),
        ("Burgers-v2", {}, {}),
        ("BurgersFine-v2", {}, {"task": "fine"}),
        ("Burgers2D-v2", {}, {"task": "2d"}),
    ],
)
def test_what_each_id_means(name, keys, task):
    assert gymnasium.make(name, **keys).unwrapped.task == Task(**task)


def test_importing_the_package_registers_the_ids_without_torch():
    code = "import sys, burgers_rl, gymnasium; gymnasium.spec('Burgers-v1'); print(*sys.modules)"
    assert "torch" not in run_python(code).split()


def test_a_scheme_with_weights_steps():
    weight = torch.nn.Parameter(torch.tensor(0.5))
    env = FACES["vec"](scheme=lambda u, force, task: weight * u, **TINY_TASK)
    first = start(env)
    np.testing.assert_array_equal(push(env)[0][..., 0], 0.5 * first[..., 0])


def test_each_env_can_have_its_own_options():
    env, plain = (BurgersEnv(2, seed=0, **TINY_TASK) for _ in range(2))
    obs, expected = start(env, [{}, {"goal": np.ones(8)}]), start(plain)
    expected[1, :, 1] = 1
    np.testing.assert_array_equal(obs, expected)


@every_face
@pytest.mark.parametrize("backend", ["torch", "phiflow"])
def test_a_copy_goes_on_as_the_env_does(face, backend):
    if backend == "phiflow":
        skip_without("phi")
    env = FACES[face](backend=backend, cells=8, step_count=2)
    start(env)
    push(env)
    if (face, backend) == ("vec", "torch"):
        env.render()
    copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = push(env)
    for twin in copies:
        np.testing.assert_equal(push(twin), expected)


@pytest.mark.parametrize("limit", [2, 4, 9])
def test_make_vec_truncates_as_time_limit_does(limit):
    flags = []
    for mode in ("vector_entry_point", "sync"):
        keys = {"max_episode_steps": limit, "disable_env_checker": True} | TINY_TASK
        env = gymnasium.make_vec("Burgers-v2", 2, mode, **keys)
        env.reset(seed=0)
        flags.append([env.step(np.zeros((2, 8)))[2:4] for _ in range(10)])
    np.testing.assert_equal(*flags)
