"""The off-policy updates against stable-baselines3's, and the replay buffer."""

import copy
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from learning import OFF_POLICY, SMALL, advanced, build, some_cases, weights
from sb3_contrib import TQC
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from burgers_rl import Cases, UserError, rollout
from burgers_rl.learners.replay import Replay
from burgers_rl.learners.sac import quantile_loss

BOUND = 64  # stable-baselines3 holds actions in [-1, 1]


class Lent(torch.nn.Module):
    """One of our networks, with the methods that stable-baselines3 calls."""

    def __init__(self, net, rate, **members):
        super().__init__()
        self.net, self.optimizer = net, torch.optim.SGD(net.parameters(), rate)
        vars(self).update(members)


def lent_critics(critics, rate, quantiles):
    def forward(obs, actions):
        q = -critics(obs, actions * BOUND)
        return q if quantiles else q.unbind(1)

    first = {"q1_forward": lambda obs, actions: forward(obs, actions)[0]}
    return Lent(critics, rate, forward=forward, n_critics=2, quantiles_total=2 * quantiles, **first)


def stock_update(algo, ours, batch, rate):
    """One update of our networks by stable-baselines3, with plain gradient descent."""
    options = {"tau": ours.settings.tau, "gamma": 1.0, "buffer_size": 1, "learning_rate": rate}
    quantiles = getattr(ours.settings, "quantiles", 0)
    if soft := algo in ("sac", "tqc"):
        temperature = ours.log_temperature.exp().item()
        options |= {"ent_coef": f"auto_{temperature}", "target_entropy": ours.target_entropy}
    if algo == "td3":
        sigma = 0.2 * ours.settings.noise / BOUND
        options |= {"target_policy_noise": sigma, "target_noise_clip": 2.5 * sigma}
    if quantiles:
        options["top_quantiles_to_drop_per_net"] = ours.settings.dropped_quantiles
    kind = {"ddpg": DDPG, "td3": TD3, "sac": SAC, "tqc": TQC}[algo]
    model = kind(
        "MlpPolicy", gymnasium.make("Pendulum-v1"), policy_kwargs={"net_arch": []}, **options
    )
    model.set_logger(Logger(None, []))
    model.critic = lent_critics(ours.critics, rate, quantiles)
    model.critic_target = lent_critics(ours.target_critics, rate, quantiles)
    if soft:

        def action_log_prob(obs):
            mean, sigma = (
                ours.actor(obs),
                ours.log_sigma[(4 * obs[:, 0, 2]).long().clamp(max=3)].exp(),
            )
            noise = torch.randn_like(mean)
            noise[1::2] = noise[::2] * (-1 if obs is batch.obs else 1)
            return (mean + sigma[:, None] * noise) / BOUND, -8 * sigma.log()

        both = torch.nn.ParameterList([ours.log_sigma, *ours.actor.parameters()])
        model.actor = Lent(both, rate, action_log_prob=action_log_prob)
    else:
        model.actor, model.actor_target = (
            Lent(net, rate, forward=lambda obs, net=net: net(obs) / BOUND)
            for net in (ours.actor, ours.target_actor)
        )
    sample = batch.obs, batch.actions / BOUND, batch.after
    sample += batch.done[:, None].float(), -batch.costs[:, None]
    model.replay_buffer = SimpleNamespace(sample=lambda *_, **__: ReplayBufferSamples(*sample))
    torch.manual_seed(1)
    model.train(2, len(batch.obs))
    return model


@pytest.mark.parametrize("algo", OFF_POLICY)
def test_with_their_critic_loss_the_update_is_stable_baselines3s(algo):
    """Targets, the actor's loss, the temperature, the delay and the target networks."""
    rate, options = 1e-5, {"learning_rate": 0.1, "tau": 0.3, "policy_noise": 1.0}
    if algo in ("ddpg", "td3"):
        del options["policy_noise"]
    ours, theirs = (advanced(build(algo, **options)) for _ in range(2))
    batch = ours.replay.sample(16)
    if hasattr(ours, "log_sigma"):
        ours.temperature_optimiser.state.clear()
        ours.target_entropy = theirs.target_entropy = ours.target_entropy + 5

    def state(learner):
        names = {"actor", "critics", "target_actor", "target_critics"} & {*learner.parts}
        found = {name: weights(getattr(learner, name)) for name in names}
        return found | (
            {"sigma": learner.log_sigma.detach().clone()} if algo in ("sac", "tqc") else {}
        )

    def their_loss(estimates, targets, importance):
        if algo == "tqc":
            return quantile_huber_loss(
                -estimates, -targets[:, None], sum_over_quantiles=False
            ), None
        squares = (estimates[..., 0] - targets).square().mean(0).sum()
        return squares * (0.5 if algo == "sac" else 1), None

    ours.critic_loss, start = their_loss, state(ours)
    for optimiser in (ours.actor_optimiser, ours.critic_optimiser):
        sgd = torch.optim.SGD(optimiser.parameters, rate)
        optimiser.step = lambda _, sgd=sgd: sgd.step()
    torch.manual_seed(1)
    logs = [ours.update(batch, rate) for _ in range(2)]
    model = stock_update(algo, theirs, batch, rate)
    for name in logs[1]:
        mean = torch.stack([log[name] for log in logs if name in log]).mean().item()
        assert mean == pytest.approx(model.logger.name_to_value[f"train/{name}"], rel=2e-6)
    for name, after in state(theirs).items():
        change = (after - start[name]).norm()
        assert (state(ours)[name] - after).norm() < 0.02 * change, name
    if algo in ("sac", "tqc"):
        moved = ours.log_temperature - theirs.log_temperature
        assert moved.item() == pytest.approx(2 * rate, rel=0.05)
        assert model.log_ent_coef.item() == pytest.approx(ours.log_temperature.item(), abs=1e-6)


def test_the_critic_loss_by_hand():
    learner = build("ddpg", twin_value_weight=3)
    estimates, targets = torch.tensor([[5.0, 5, 15, 15], [2, 4, 15, 23]])
    importance = torch.tensor([1.5, 1.5, 0.5, 0.5])
    loss, errors = learner.critic_loss(estimates.view(4, 1, 1), targets[:, None], importance)
    first = 6**0.5 * ((2 / 6) ** 2 + 3 * (1 / 6) ** 2) / 2  # the scales are 6 and 16
    second = 16**0.5 * ((4 / 16) ** 2 + 3 * (4 / 16) ** 2) / 2
    assert loss.item() == pytest.approx((1.5 * first + 0.5 * second) / 2)
    assert errors.tolist() == pytest.approx([3 / 6, 1 / 6, 0, 8 / 16])


def test_an_outlier_pulls_no_harder_than_four_mean_errors():
    estimates, targets = torch.full((20, 1, 1), 5.0, requires_grad=True), torch.full((20, 1), 4.0)
    targets[:2] = -86
    build("ddpg").critic_loss(estimates, targets, torch.ones(20))[0].backward()
    assert (estimates.grad[0] / estimates.grad[-1]).item() == pytest.approx(4 * 10)


def test_the_quantile_loss_is_sb3_contribs():
    torch.manual_seed(0)
    quantiles, samples = 2 * torch.randn(6, 2, 5), 2 * torch.randn(6, 1, 8)
    theirs = quantile_huber_loss(-quantiles, -samples, sum_over_quantiles=False)
    torch.testing.assert_close(quantile_loss(quantiles, samples, torch.tensor(1.0)).mean(), theirs)


def test_tqc_spreads_its_quantiles_over_the_targets():
    estimates = torch.full((2, 2, 15), 5.0, requires_grad=True)
    targets = torch.tensor([[4.0, 7.0]] * 2)
    build("tqc").critic_loss(estimates, targets, torch.ones(2))[0].backward()
    assert (estimates.grad[..., 0] < 0).all()
    assert (estimates.grad[..., -1] > 0).all()


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_training_sets_the_priorities_and_uses_their_weights(algo):
    learner, seen = build(algo, prioritised=True), []
    loss = learner.critic_loss
    learner.critic_loss = lambda *args: seen.append(args[2]) or loss(*args)
    advanced(learner, 1, 0.5)
    assert learner.replay.priorities[: len(learner.replay)].unique().numel() > 8
    assert seen[-1].std() > 0.01


def filled_replay(task=SMALL, **settings):
    run = rollout(task, some_cases(task)[:2], lambda obs: obs[..., 0])
    replay = Replay(task, 2, torch.device("cpu"), **settings)
    replay.add(run.observations, run.actions, run.rewards)
    torch.manual_seed(0)
    return run, replay


def assert_drawn_from(run, batch, n_steps):
    for row, place in enumerate(batch.places.tolist()):
        episode, k = divmod(place, 4)
        cost = -run.rewards[episode, k : k + n_steps].sum()
        torch.testing.assert_close(batch.costs[row], cost)
        assert torch.equal(batch.obs[row], run.observations[episode, k])
        assert torch.equal(batch.actions[row], run.actions[episode, k])
        assert torch.equal(batch.after[row], run.observations[episode, min(k + n_steps, 4)])
        assert batch.done[row] == (k + n_steps >= 4)


def test_n_step_returns_stop_at_the_end_of_the_episode():
    run, replay = filled_replay(n_steps=3)
    batch = replay.sample(16)
    assert_drawn_from(run, batch, 3)
    assert ((batch.places[::2] - batch.places[1::2]).abs() == 4).all()  # twins, at one time


def tracking(u, force, goal, step):
    return (step + 1) * (u - goal).abs()


@pytest.mark.parametrize("keys", [{}, {"running_cost": tracking}, {"state_weight": 2}])
def test_hindsight_gives_the_episode_that_had_the_reached_state_as_its_goal(keys):
    task = SMALL.changed(keys)
    run, replay = filled_replay(task, n_steps=2, hindsight=1)
    reached = Cases(run.states[:, 0].numpy(), run.states[:, -1].numpy(), task=task)
    stored = copy.deepcopy(replay.arrays())
    assert_drawn_from(rollout(task, reached, lambda obs: obs[..., 0]), replay.sample(16), 2)
    assert all(map(torch.equal, replay.arrays(), stored))


def test_hindsight_is_refused_where_it_would_guess_the_cost():
    with pytest.raises(UserError, match="hindsight .* sensor_noise"):
        build("td3", SMALL.changed({"running_cost": tracking, "sensor_noise": 0.1}), hindsight=0.5)


def test_prioritised_replay_draws_large_errors_more_and_weighs_them_less():
    _, replay = filled_replay(prioritised=True)
    places = torch.arange(8)
    replay.reprioritise(places, (places % 4 == 2).float())
    batch, ratio = replay.sample(2000, correction=0.5), 401**0.6
    hot = batch.places % 4 == 2
    assert hot.float().mean().item() == pytest.approx(ratio / (ratio + 3), abs=0.02)
    assert (batch.importance[~hot][0] / batch.importance[hot][0]).item() == pytest.approx(
        ratio**0.5
    )


def test_the_importance_weights_reach_their_full_power_with_the_budget():
    learner, powers = build("td3", prioritised=True, gradient_steps=1), []
    sample = learner.replay.sample
    learner.replay.sample = lambda pairs, power: powers.append(power) or sample(pairs, power)
    advanced(learner, 1, 0)
    assert powers == pytest.approx([0.4, 1])


def test_negative_costs_are_replayed_with_one_shift_that_makes_them_positive():
    run, replay = filled_replay(SMALL.changed({"running_cost": lambda u, *_: u - 50}))
    batch = replay.sample(32)
    shifts = batch.costs + run.rewards.flatten()[batch.places]
    assert shifts.tolist() == pytest.approx([run.rewards.max().item()] * 64, rel=1e-4)


def test_under_the_users_cost_a_critic_tells_apart_forces_that_push_to_one_state():
    critics = build("ddpg", SMALL.changed({"running_cost": tracking})).critics
    torch.nn.init.zeros_(critics.nets[0].local.weight)  # leaves only what the CNN reads
    force = torch.ones(2, 8) * torch.tensor([[1.0], [-1.0]])
    first, second = critics(SMALL.observe(-SMALL.dt * force, 0 * force, 0), force)
    assert not torch.equal(first, second)
