"""Recordings and Minari's own tools, in both directions."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY, TINY_TASK, skip_without

from burgers_rl import Domain, Task, UserError, record, train
from burgers_rl.rollouts import recording

skip_without("minari")
import minari  # noqa: E402
from minari.data_collector import EpisodeBuffer  # noqa: E402

SMALL = Task.from_dict(TINY_TASK)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author


@pytest.fixture(autouse=True)
def _minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def collect(name, env, state_env=True, steps=4):
    """As another tool would: two episodes, whose seeds are those of `reset`."""
    episodes = []
    for seed in (0, 1):
        observations, actions, ends = [env.reset(seed=seed)[0]], [], []
        for _ in range(steps):
            actions.append(np.full(8, 0.1, np.float32))
            obs, _, done, *_ = env.step(actions[-1])
            observations.append(obs)
            ends.append(done)
        arrays = map(np.array, (observations, actions, np.zeros(steps), ends, [False] * steps))
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        episodes.append(EpisodeBuffer(seed=seed, **dict(zip(keys, arrays, strict=True))))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(name, episodes, env if state_env else None, **spaces)


def make(**keys):
    return gymnasium.make("Burgers-v2", **TINY_TASK | keys)


@pytest.mark.parametrize(("name", "given"), [("shown", "shown-v0"), ("a b.c-v2", "a_b_c-v2")])
def test_minari_recovers_the_env_that_replays_a_recording(name, given):
    task = SMALL.changed({"viscosity": 0.01, "actuators": 3})
    record("nudging", name, count=2, config=task)
    dataset = minari.MinariDataset(f"{name}/data")
    assert (dataset.spec.dataset_id, dataset.spec.total_steps) == (given, 8)
    env, episode = dataset.recover_environment(), dataset[1]
    assert (env.unwrapped.task, env.observation_space) == (task, dataset.observation_space)
    initial, goal, _ = episode.observations[0].T
    env.reset(options={"initial": initial, "goal": goal})
    rewards = [env.step(action)[1] for action in episode.actions]
    np.testing.assert_allclose(rewards, episode.rewards, rtol=1e-4)


@pytest.mark.parametrize("keys", [{}, {"hidden_cells": ["2:4"], "process_noise": 0.1}])
def test_what_minari_filters_splits_and_combines_teaches(keys):
    task = SMALL.changed(keys)
    first = record("nudging", "a-v0", count=4, config=task)
    record("zero", "b-v0", count=4, seed=1, config=task)
    odd = minari.load_dataset("a-v0").filter_episodes(lambda episode: episode.id in (1, 3))
    part, _ = minari.split_dataset(minari.load_dataset("b-v0"), [3, 1], seed=0)
    minari.combine_datasets([odd, part], "both-v0")
    both = recording.load("both-v0", task)
    assert (both.task, len(both.rewards)) == (task, 5)
    torch.testing.assert_close(both.actions[:2], first.actions[1::2])
    assert np.isin(first.fingerprints, both.fingerprints).tolist() == [False, True] * 2
    train("run", TINY | keys, algo="bc", teacher="both-v0", steps=16, progress=False)


@pytest.mark.parametrize("state_env", [True, False])
def test_another_tools_episodes_get_their_true_rewards_and_identities(state_env):
    collect("theirs-v0", env := make(), state_env)
    theirs = recording.load("theirs-v0", SMALL)
    env.reset(seed=1)
    assert theirs.fingerprints[1] == env.unwrapped._batch.episode.cases.fingerprints()[0]
    rewards = [env.step(action.numpy())[1] for action in theirs.actions[1]]
    np.testing.assert_allclose(theirs.rewards[1], rewards, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("name", "keys"),
    [("Burgers-v0", {}), ("Burgers-v2", {"task": "noisy"}), ("Burgers-v2", {"backend": "phiflow"})],
)
def test_an_envs_spec_names_its_task(name, keys):
    env = gymnasium.make(name, domain=Domain((8,)), step_count=4, dt=0.1, **keys)
    collect("theirs-v0", env)
    assert recording.load("theirs-v0").task == env.unwrapped.task


def test_minaris_collector_may_not_smuggle_test_cases_in():
    first = record("zero", "leak-v0", range="0:1", config=SMALL).observations[0, 0].numpy()
    env = minari.DataCollector(make())
    env.reset(options={"initial": first[:, 0], "goal": first[:, 1], "minari_autoseed": True})
    for _ in range(4):
        env.step(np.zeros(8, np.float32))
    env.create_dataset("collected-v0")
    with pytest.raises(UserError, match="holds test cases"):
        train("run", TINY, algo="bc", teacher="collected-v0", steps=16)


def test_episodes_that_are_not_what_they_seem_are_refused():
    def rescaled(env):
        return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    noise = {"sensor_noise": 0.1}
    collect("rescaled-v0", rescaled(make()), state_env=False)
    collect("thicker-v0", make(viscosity=0.03), state_env=False)
    collect("stated-v0", make(viscosity=0.03))
    collect("short-v0", make(), steps=2)
    collect("noisy-v0", rescaled(make(**noise)))  # whose spec Minari cannot store
    collect("clipped-v0", gymnasium.wrappers.ClipAction(make(**noise)))
    collect("arrow-v0", make())
    path = Path("arrow-v0/data/metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"data_format": "arrow"}))
    for name, keys, cause in [
        ("rescaled", {}, "do not lead to its observations"),
        ("thicker", {}, "do not lead to its observations"),
        ("stated", {}, "another task"),
        ("short", {}, "whole episodes"),
        ("noisy", noise, "cannot be checked"),
        ("clipped", noise, "behind ClipAction"),
        ("arrow", {}, "only hdf5"),
    ]:
        with pytest.raises(UserError, match=cause):
            train("run", TINY | keys, algo="bc", teacher=f"{name}-v0", steps=16)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"viscosity": [0.001, 0.01], "hidden_cells": ["2:4"]},
        {"sensors": 3, "sensor_noise": 0.1, "process_noise": 0.1},
    ],
)
def test_reset_with_recorded_seed_and_options_reproduces_episode(keys):
    record("zero", "source-v0", count=2, config=SMALL.changed(keys))
    source = minari.load_dataset("source-v0")
    for dataset in (source, minari.combine_datasets([source], "combined-v0")):
        env, episode = dataset.recover_environment(), dataset[1]
        [metadata] = dataset.storage.get_episode_metadata([1])
        observations = [env.reset(seed=metadata["seed"], options=metadata.get("options"))[0]]
        observations += [env.step(action)[0] for action in episode.actions]
        np.testing.assert_allclose(observations, episode.observations, atol=1e-5)


def test_record_with_fields_above_attribute_limit_stores_no_seed():
    task = Task(cells=(96, 96), step_count=1, dt=0.001)
    recorded = record("zero", "large-v0", count=1, config=task)
    [metadata] = minari.load_dataset("large-v0").storage.get_episode_metadata([0])
    assert not metadata.keys() & {"seed", "options"}
    assert recorded.fingerprints[0] in recording.load("large-v0").fingerprints


def test_record_in_minari_namespace_has_namespaced_id():
    record("zero", "burgers/zero-v1", count=1, config=SMALL)
    assert minari.load_dataset("burgers/zero-v1").id == "burgers/zero-v1"


def test_data_collector_with_infos_and_task_object_recovers_environment():
    env = minari.DataCollector(gymnasium.make("Burgers-v2", task=SMALL), record_infos=True)
    env.reset()
    rewards = [env.step(np.ones(8, np.float32))[1] for _ in range(4)]
    dataset = env.create_dataset("collected-v0")
    np.testing.assert_allclose(dataset[0].infos["rew_unnormalized"], [0, *rewards])
    recovered = dataset.recover_environment()
    assert recovered.unwrapped.task == recording.load("collected-v0").task == SMALL
    [metadata] = dataset.storage.get_episode_metadata([0])
    observation, _ = recovered.reset(seed=metadata["seed"])
    np.testing.assert_array_equal(observation, dataset[0].observations[0])
