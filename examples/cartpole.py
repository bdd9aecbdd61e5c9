"""Solve Gymnasium's CartPole with actors and a learner that share nothing but two channels.

    pip install gymnasium
    python examples/cartpole.py

Actors take weights from one channel, play, and send what happened on the other. The learner runs PPO while
they play on.
"""

import argparse
import itertools
import multiprocessing

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical

import paceline

GAME, GAMES_AT_ONCE, STEPS = "CartPole-v1", 32, 32
DISCOUNT, TRACE, CLIP, EPOCHS = 0.98, 0.8, 0.2, 10


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def act(policies, rollouts, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, games = network(2), gymnasium.make_vec(GAME, GAMES_AT_ONCE)
    state, ended = torch.tensor(games.reset(seed=seed)[0]), torch.zeros(GAMES_AT_ONCE, dtype=torch.bool)
    for weights in policies:  # Until the learner closes the channel.
        policy.load_state_dict(weights)
        steps = []
        for _ in range(STEPS):
            odds = Categorical(logits=policy(state), validate_args=False)
            action = odds.sample()
            after, reward, fell, timed_out = map(torch.tensor, games.step(action.numpy())[:4])
            # The step after a game's end only starts the next game, and counts for nothing.
            counts, ended = ~ended, fell | timed_out
            steps.append((state, action, odds.log_prob(action), reward, after, fell, ended, counts))
            state = after
        rollouts.send([torch.stack(column) for column in zip(*steps, strict=True)])


def learn(policy, critic, optimizer, rollout):
    state, action, log_odds, reward, after, fell, ended, counts = rollout
    with torch.no_grad():
        value = critic(state)[..., 0]
        advantage = reward + DISCOUNT * ~fell * critic(after)[..., 0] - value
        for step in reversed(range(STEPS - 1)):
            advantage[step] += DISCOUNT * TRACE * ~ended[step] * advantage[step + 1]
    state, action, log_odds, advantage, value = (
        x[counts] for x in (state, action, log_odds, advantage, value)
    )
    target, advantage = value + advantage, (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        ratio = (Categorical(logits=policy(state)).log_prob(action) - log_odds).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        optimizer.zero_grad()
        (nn.functional.mse_loss(critic(state)[:, 0], target) - gain).backward()
        optimizer.step()


@torch.no_grad()
def score(policy, seed):
    """The mean return of 100 games, with the likeliest action at each step."""
    games = gymnasium.make_vec(GAME, 100)
    state, total, playing = games.reset(seed=seed)[0], 0.0, torch.ones(100, dtype=torch.bool).numpy()
    while playing.any():
        state, reward, fell, timed_out, _ = games.step(policy(torch.tensor(state)).argmax(1).numpy())
        total += reward[playing].sum()
        playing &= ~(fell | timed_out)
    return total / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--actors", type=int, default=2, choices=range(1, 9), metavar="1..8")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)

    policies, rollouts = paceline.Channel(options.actors), paceline.Channel(options.actors)
    for number in range(options.actors):
        multiprocessing.Process(target=act, args=(policies, rollouts, options.seed + number)).start()

    policy, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=2e-3)
    try:
        for _ in range(options.actors):
            policies.send(policy.state_dict())
        for update, rollout in enumerate(itertools.islice(rollouts, 1000), 1):
            policies.send(policy.state_dict())
            learn(policy, critic, optimizer, rollout)
            if update % 5 == 0:
                mean = score(policy, seed=1000 + update)
                print(f"{update * STEPS * GAMES_AT_ONCE:>9,} steps: {mean:5.1f}")
                if mean == 500:
                    break
    finally:
        policies.close()
    mean, needed = score(policy, seed=999), gymnasium.spec(GAME).reward_threshold
    print(f"Mean return of 100 new games: {mean:.1f}. {needed:g} solves it.")


if __name__ == "__main__":
    main()
