"""A client of a game for two: both see a target, and are paid if their numbers add up to it.

Usage: sum_game_client.py TOKEN_FILE --url URL
"""

import random
import sys

from benchmarl.client import PolicyClient

ROUNDS, AGENTS = 5, ("left", "right")
SPACES = {
    "groups": {
        "players": {
            "agents": list(AGENTS),
            "observation": {"type": "Discrete", "n": 5},
            "action": {"type": "Discrete", "n": 4},
            "action_mask": True,
        }
    },
    "state": {"type": "Box", "shape": [2]},
}


def play_episode(client):
    episode = client.start_episode()
    for time in range(ROUNDS):
        target = random.randrange(5)
        seen = {"observation": target, "action_mask": [1, 1, 1, 0]}
        actions = client.get_action(episode, dict.fromkeys(AGENTS, seen), state=[time, target])
        assert 3 not in actions.values()
        client.log_returns(episode, dict.fromkeys(AGENTS, float(sum(actions.values()) == target)))
    client.end_episode(episode, {}, truncated=False)


if __name__ == "__main__":
    client = PolicyClient(sys.argv[3], token_file=sys.argv[1])
    while True:
        play_episode(client)
