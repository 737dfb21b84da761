"""Play CartPole for a run that trains from outside, until that run ends. See docs/external.md."""

import argparse
import random

import gymnasium

from benchmarl.client import PolicyClient, ServerUnavailableError


def play_episode(client, env, logged_fraction):
    observation, _ = env.reset(seed=random.randrange(2**32))
    episode, terminated, truncated = client.start_episode(), False, False
    while not (terminated or truncated):
        if random.random() < logged_fraction:
            # An action that is chosen here, as an operator or an older controller would.
            action = env.action_space.sample()
            client.log_action(episode, {"cart": observation}, {"cart": action})
        else:
            action = client.get_action(episode, {"cart": observation})["cart"]
        observation, reward, terminated, truncated, _ = env.step(action)
        client.log_returns(episode, {"cart": reward})
    client.end_episode(episode, {"cart": observation}, truncated=not terminated)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("token_file", help="the server's, which is ~/.config/benchmarl/token")
    parser.add_argument("--url", default="http://127.0.0.1:8765")
    parser.add_argument("--logged", type=float, default=0, help="the share of random actions")
    arguments = parser.parse_args()
    client = PolicyClient(arguments.url, token_file=arguments.token_file)
    env = gymnasium.make("CartPole-v1")
    try:
        while True:
            play_episode(client, env, arguments.logged)
    except ServerUnavailableError:
        print("The server is gone, so the run has ended.")


if __name__ == "__main__":
    main()
