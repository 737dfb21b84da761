"""Journals that are written directly, as a server would write them."""

from pathlib import Path

import numpy as np

from benchmarl.data.external.journal import JournalWriter, Record
from benchmarl.environments import ExternalTask


def declare(agents=("a",), size=1, action=None, state=None, **group):
    """Return the content of a spaces file with the one group "agent"."""
    group = {
        "agents": list(agents),
        "observation": {"type": "Box", "shape": [size]},
        "action": action or {"type": "Discrete", "n": 3},
        **group,
    }
    return {"groups": {"agent": group}, "state": state and {"type": "Box", "shape": [state]}}


def external_task(spaces=None, **config):
    return ExternalTask.OWN.get_task({"spaces": spaces or declare(), **config})


def write_journal(records, path="journal.bin"):
    writer = JournalWriter(Path(path))
    for record in records:
        writer.append(record)
    writer.close()
    return path


def observe(*values):
    """Return the arrays of one number for each agent. None is an absent agent."""
    return {
        ("agent", "mask"): np.array([value is not None for value in values]),
        ("agent", "observation"): np.array([[value or 0] for value in values], np.float32),
    }


def step(episode, *values, version=0, action=1):
    arrays = observe(*values) | {("agent", "action"): np.full(len(values), action)}
    if version is not None:
        arrays["agent", "log_prob"] = np.full(len(values), -1, np.float32)
    return Record("step", episode, {"version": version}, arrays)


def returns(episode, *rewards, terminated=None):
    arrays = {("agent", "reward"): np.array(rewards, np.float32)}
    if terminated is not None:
        arrays["agent", "terminated"] = np.array(terminated)
    return Record("returns", episode, {}, arrays)


def end(episode, reason, *values):
    return Record("end", episode, {"reason": reason}, observe(*values) if values else {})


def play(episode, versions, reason="terminated"):
    """Return an episode of one agent that observes 1, 2, 3 and so on, and gets 1 at each step."""
    records = []
    for time, version in enumerate(versions, 1):
        records += [step(episode, time, version=version, action=time % 3), returns(episode, 1)]
    return [*records, end(episode, reason, *[len(versions) + 1] * (reason == "truncated"))]


def interleave(n_episodes=30, n_clients=3, frames_per_version=12):
    """Return the records of clients that play episodes of several lengths at once."""
    generator, records, open_episodes, n_steps = np.random.default_rng(0), [], {}, 0
    names = [f"e{number}" for number in range(n_episodes)]
    while names or open_episodes:
        if names and len(open_episodes) < n_clients:
            open_episodes[names.pop(0)] = generator.integers(2, 9)
        name = generator.choice(list(open_episodes)).item()
        if not open_episodes[name]:
            reason = generator.choice(["terminated", "truncated", "abandoned"]).item()
            records.append(end(name, reason, *[generator.random()] * (reason == "truncated")))
            del open_episodes[name]
            continue
        open_episodes[name], n_steps = open_episodes[name] - 1, n_steps + 1
        version, action = max(n_steps // frames_per_version - 2, 0), generator.integers(3)
        records.append(step(name, generator.random(), version=version, action=action))
        records.append(returns(name, generator.random()))
    return records
