"""Replay the health checks on the CSV logs of finished runs, to look for false alarms.

    python benchmarks/health.py SWEEP_OR_RUN [...]

Use it after changing a rule, on runs that are known to be healthy. It exits with status 1 if any
run has a finding. Logs hold no observations and no episode counts, so it cannot replay
`identical_agents` and `one_step_episodes`, and it gives each batch's mean return the same weight.
Continuous actions are taken to be two numbers in [-1, 1], as in most VMAS tasks.
"""

import argparse
import collections
import statistics
import sys
from pathlib import Path

from benchmarl.monitoring.health_rules import Evidence, Setting, diagnose
from benchmarl.monitoring.traces import find_span
from benchmarl.storage.status_files import CONFIG, STATUS, Status, read_record

SERIES = {name: name for name in ("kl_approx", "entropy", "explained_variance", "alpha")}
SERIES |= {f"grad_norm_loss{name}": "actor_gradient" for name in ("", "_objective", "_actor")}


def read_iterations(folder):
    """Return the logged values of each iteration, in order."""
    rows = collections.defaultdict(dict)
    for file in folder.glob("*/scalars/*.csv"):
        for line in file.read_text().split():
            iteration, value = line.split(",")
            rows[int(iteration)][file.stem] = float(value)
    return [(i, rows[i]) for i in sorted(rows) if "counters_total_frames" in rows[i]]


def replay(folder):
    """Return the first frame count and text of each finding of a run with one group."""
    saved, (group,) = read_record(folder / CONFIG), Status.read(folder).groups
    config, iterations = saved["experiment"]["fields"], read_iterations(folder)
    kind = "on" if any(f"train_{group}_loss_objective" in row for _, row in iterations) else "off"
    max_steps = saved["task"]["fields"].get("max_steps") or 100
    is_continuous = "vmas" in saved["task"]["class"] and config["prefer_continuous_actions"]
    actions = {"half_ranges": (1, 1)} if is_continuous else {"n_actions": 2, "is_masked": True}
    # Many updates in each iteration let the critic's check begin as early as it ever can.
    setting = Setting(max_steps, updates_per_iteration=1000, **actions)
    evidence, found, returns, closed_at, rewards = Evidence(), {}, [], 0, set()

    def judge(is_final):
        for check, _, text in diagnose({group: (evidence, setting)}, is_final=is_final):
            found.setdefault(check, (evidence.frames, text))

    for iteration, row in iterations:
        frames = int(row["counters_total_frames"])
        is_sampled = find_span(frames) != find_span(evidence.frames)
        evidence.frames, evidence.episodes = frames, frames // max_steps
        evidence.iterations = iteration + 1
        low, mean, high = (row[f"collection_reward_reward_{s}"] for s in ("min", "mean", "max"))
        rewards |= {low, high}
        evidence.constant_reward = low if len(rewards) == 1 else None
        if (name := "collection_reward_episode_reward_") + "mean" in row:
            returns.append(row[f"{name}mean"])
            evidence.worst_return = min(evidence.worst_return, row[f"{name}min"])
            evidence.best_return = max(evidence.best_return, row[f"{name}max"])
        if not is_sampled:
            continue
        if returns and frames - closed_at >= config[f"{kind}_policy_n_envs_per_worker"] * max_steps:
            evidence.returns.append(statistics.fmean(returns))
            returns, closed_at = [], frames
        samples = {SERIES[n]: row[key] for n in SERIES if (key := f"train_{group}_{n}") in row}
        samples["reward_density"] = (mean - low) / (high - low) if high > low else 0
        for name, value in samples.items():
            evidence.samples.setdefault(name, []).append(value)
        judge(is_final=False)
    judge(is_final=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path)
    runs = [file.parent for root in parser.parse_args().folders for file in root.rglob(STATUS)]
    findings = {run: replay(run) for run in sorted(runs) if Status.read(run).is_concluded}
    for run, found in findings.items():
        for check, (frames, text) in found.items():
            print(f"{run.name}: {check} at {frames:,} frames. {text}")
    n_sick = sum(map(bool, findings.values()))
    print(f"{n_sick} of {len(findings)} finished runs have a finding.")
    sys.exit(n_sick > 0)


if __name__ == "__main__":
    main()
