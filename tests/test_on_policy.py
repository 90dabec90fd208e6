"""The losses of `ppo`, `a2c` and `gail`, pinned to worked values."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from learning import SMALL, advanced, build, some_cases, weights
from stable_baselines3 import A2C, PPO

from burgers_rl import load_policy
from burgers_rl.learners.credit import Regions
from burgers_rl.learners.on_policy import generalised_advantage, slope_loss, value_loss
from burgers_rl.learners.sb3 import logged, minibatches
from burgers_rl.learners.store import EpisodeStore
from burgers_rl.learners.twins import paired


def one_update(learner, ratios):
    """The logged loss on a rollout whose likelihood ratios, and advantages, are known."""
    policy = learner.model.policy
    run, means = learner.play_twins(policy.sigma, np.random.default_rng(0))
    obs = run.observations[:, :-1]
    log_prob = policy.log_prob(run.actions, means)
    advantages = torch.tensor([1.0, 1, -2, -2]).view(4, 1, 1).expand_as(means)
    old = log_prob - torch.tensor(ratios).log().view(4, 1, 1)
    learner.model.update([*map(paired, (obs, run.actions, old, advantages))], 0.0)
    return logged(learner.model), (advantages * log_prob).mean().item()


@pytest.mark.parametrize("clip", [0.2, 0.3])
def test_ppo_clips_the_ratio_where_that_is_cautious(clip):
    learner = build("ppo", batch_size=16, n_epochs=1, clip_range=clip)
    log, _ = one_update(learner, [2, 0.5, 2, 0.5])
    assert isinstance(learner.model, PPO)
    assert log["policy_loss"] == pytest.approx(-(1 + clip + 0.5 - 2 * 2 - 2 * (1 - clip)) / 4, 1e-5)


def test_a2c_weighs_the_log_likelihood_by_the_advantage():
    learner = build("a2c")
    log, gain = one_update(learner, [2, 0.5, 2, 0.5])
    assert isinstance(learner.model, A2C)
    assert log["policy_loss"] == pytest.approx(-gain, 1e-5)


def test_the_likelihood_is_a_gaussians_and_leaves_out_unforced_cells():
    task = SMALL.changed({"unforced_cells": ["0:2"]})
    policy = build("ppo", task).model.policy
    policy.sigma = 0.5
    log_prob = policy.log_prob(torch.full((1, 8), 1.5), torch.full((1, 8), 0.5))
    assert log_prob.tolist() == [[0, 0] + [-2] * 6]


def test_gae_by_hand():
    costs, values = torch.tensor([[1.0, 2, 4], [3, 2, 1]]).view(2, 1, 1, 3, 1)
    surprise = generalised_advantage(costs, values, gamma=0.5, decay=0.5)
    assert surprise.flatten().tolist() == [-1 + 0.25 * 1.25, 0.5 + 0.25 * 3, 3]


def test_the_value_loss_by_hand():
    errors, scale, typical = torch.tensor([[[1.0], [0.6]]]), torch.tensor([[4.0]]), torch.tensor(1)
    level, gap = 0.8 / 4, 10 * 0.4 / 2
    expected = (level**2 / 2 + 0.5 * (gap - 0.25)) / 2
    assert value_loss(errors, scale, typical, 10).item() == pytest.approx(expected)


@pytest.mark.parametrize("local_credit", [True, False])
def test_what_is_minimised_is_the_tasks_cost(local_credit):
    learner = build("ppo", local_credit=local_credit)
    run, _ = learner.play_twins(0.5, np.random.default_rng(0))
    expected = run.forces.square()
    expected[:, -1] += 32 * ((run.goal - run.states[:, -1]) / 0.1).square()
    expected = expected if local_credit else expected.sum(2, keepdim=True)
    torch.testing.assert_close(learner.costs(run, 1, None), expected)


def test_twins_share_a_case_and_a_minibatch_and_take_opposite_noise():
    run, means = build("ppo").play_twins(0.5, np.random.default_rng(0))
    noise, starts = paired(run.actions - means), paired(run.states[:, 0])
    torch.testing.assert_close(noise[:, 0], -noise[:, 1])
    assert torch.equal(starts[:, 0], starts[:, 1])
    assert not torch.equal(starts[0], starts[1])
    rows = [batch for (batch,) in minibatches([torch.arange(12).view(2, 2, 3)], 4)]
    assert [(batch[1::2] - batch[::2]).tolist() for batch in rows] == [[3, 3]] * 3
    assert sorted(torch.cat(rows).tolist()) == list(range(12))


@pytest.mark.parametrize("boundary", ["zero", "periodic"])
def test_a_region_is_the_cells_within_the_radius(boundary):
    costs = torch.zeros(4, 5, 2)
    costs[0, 2] = 0.5
    task = SMALL.changed({"cells": [4, 5], "boundary": boundary})
    expected = torch.zeros(4, 5)
    expected[[0, 1, -1] if boundary == "periodic" else [0, 1], 1:4] = 1
    torch.testing.assert_close(Regions(task, 1).total(costs.view(1, -1)).view(4, 5), expected)


@pytest.mark.parametrize(
    ("settings", "early", "last"),
    [
        ({}, range(8), [4]),
        ({"local_credit": False}, range(8), range(8)),
        ({"credit_radius": 1}, [3, 4, 5], [4]),
    ],
)
def test_a_cost_in_one_cell_counts_against_the_forces_that_get_its_credit(settings, early, last):
    learner, costs, seen = build("ppo", gamma=0, **settings), torch.zeros(4, 4, 8), []
    costs[0, :, 4] = 1
    learner.costs = lambda *_: costs
    learner.model.update = lambda rollout, rate: seen.append(rollout[3])
    advanced(learner, 1)
    worse, better = seen[0][0]
    assert torch.equal(worse, -better)
    assert (worse[0] < 0).nonzero().flatten().tolist() == list(early)
    assert (worse[-1] < 0).nonzero().flatten().tolist() == list(last)


def withhold(learner, *names):
    play = learner.play

    def blind(*args):
        run = play(*args)
        return replace(run, **{name: spoilt(getattr(run, name)) for name in names})

    def spoilt(part):
        return tuple(map(spoilt, part)) if isinstance(part, tuple) else part * torch.nan

    learner.play = blind
    return learner


@pytest.mark.parametrize(
    ("algo", "settings", "unseen"),
    [
        ("ppo", {"local_credit": False}, ["step_costs"]),
        ("a2c", {"local_credit": False}, ["step_costs"]),
        ("td3", {"hindsight": 0.5}, ["step_costs"]),
        ("sac", {}, ["step_costs"]),
        ("gail", {}, ["step_costs", "rewards"]),
        ("bc", {}, ["step_costs", "rewards"]),
    ],
)
def test_a_learner_needs_no_more_than_it_says(algo, settings, unseen):
    blind = advanced(withhold(build(algo, **settings), "states", "goal", *unseen))
    assert torch.equal(weights(blind.actor), weights(advanced(build(algo, **settings)).actor))
    assert "per cell" not in blind.uses


def test_credit_by_cell_is_declared():
    assert build("ppo").uses == "costs per cell, replayable cases"
    assert build("ppo", SMALL.changed({"actuators": 2})).uses == "rewards, replayable cases"
    hidden = build(
        "a2c", SMALL.changed({"hidden_cells": ["0:2"]}), local_credit=False, credit_radius=1
    )
    assert hidden.uses == "costs per cell, hidden cells included, replayable cases"


def test_gail_learns_only_through_its_discriminators_verdict():
    learner = build("gail", gamma=0)
    before = weights(learner.actor)
    learner.discriminator.evidence = lambda obs, force, after: (None, torch.zeros_like(force))
    learner._fit_discriminator = lambda *_: torch.zeros(())
    assert torch.equal(weights(advanced(learner).actor), before)


def test_gails_discriminator_tells_the_teacher_from_the_learner():
    learner = build("gail", setup={"teacher": load_policy("zero", task=SMALL)}, batch_size=64)
    rng = np.random.default_rng(0)
    learner.demonstrations.top_up(1, rng)
    run, _ = learner.play_twins(0.01, rng)
    losses = [learner._fit_discriminator(run, 0.01, 0.05).item() for _ in range(60)]
    assert losses[-1] < 0.5 * np.log(4)
    obs, forces = run.observations[:, 0], run.forces[:, 0]
    after = run.states[:, 1]
    odds = [learner.discriminator(obs, f, after - 0.1 * (forces - f)) for f in (0 * forces, forces)]
    assert odds[0].mean() > 0 > odds[1].mean()


def test_gail_follows_its_teacher_even_against_the_tasks_cost():
    teacher = {"teacher": load_policy("zero", task=SMALL)}
    learner = build("gail", setup=teacher, n_envs=16, batch_size=32, learning_rate=0.03)
    cases = some_cases(SMALL)
    before = learner.play(cases, learner.actor, np.random.default_rng(0))
    advanced(learner, *np.linspace(1, 0.1, 25))
    after = learner.play(cases, learner.actor, np.random.default_rng(0))
    assert after.forces.square().mean() < 0.2 * before.forces.square().mean()
    assert after.cost.mean() > 2 * before.cost.mean()


def test_gails_discriminator_cannot_tell_a_learner_from_itself_by_the_noise():
    learner, rng = build("gail", n_envs=64, batch_size=256), np.random.default_rng(0)
    run = learner.play(some_cases(SMALL), learner.actor, rng)
    learner.demonstrations = EpisodeStore(SMALL, 16, learner.device)
    learner.demonstrations.add(run.observations, run.actions, run.rewards)
    noisy, _ = learner.play_twins(10.0, rng)
    losses = [learner._fit_discriminator(noisy, 10.0, 0.05).item() for _ in range(60)]
    assert np.mean(losses[-10:]) > 0.85 * np.log(4)


def test_the_slope_critic_starts_from_the_slope_of_the_last_steps_effort():
    learner = build("ppo", critic="slope")
    learner.critic.head.weight.data.zero_()
    u, goal = torch.randn(4, 8), torch.randn(2, 8).repeat_interleave(2, 0)
    effort = paired(((goal - u) / SMALL.dt).square())  # if nothing flowed
    values = paired(learner.critic(SMALL.observe(u, goal, SMALL.step_count - 1)))
    torch.testing.assert_close(values, effort - effort.mean(1, keepdim=True), rtol=1e-4, atol=1e-3)


def test_the_slope_loss_moves_each_cell_against_the_error_of_its_own_region():
    values = torch.zeros(1, 3, requires_grad=True)
    errors = torch.tensor([[[5.0, 1, 1], [1, 1, 3]]]) + values.sum()
    loss = slope_loss(values, errors, torch.tensor([[4.0, 4, 1]]))
    assert loss.item() == pytest.approx((4 + 0 + 4) / 3)
    [gradient] = torch.autograd.grad(loss, values)[0]
    assert (gradient / gradient[0]).tolist() == pytest.approx([1, 0, -2])
    assert gradient[0] > 0


def test_the_slope_critic_always_gets_twins_in_neighbouring_rows():
    learner = build("ppo", critic="slope", n_envs=6)
    seen = []
    learner.critic.register_forward_pre_hook(lambda _, args: seen.append(paired(args[0])))
    advanced(learner, 0.9)
    assert len(seen) > 1
    for obs in seen:  # the goal and the clock
        assert torch.equal(obs[:, 0, ..., 1:], obs[:, 1, ..., 1:])
