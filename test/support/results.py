"""Write synthetic results as we and other libraries do, and read what a report made of them."""

import csv
import html.parser
import json
from pathlib import Path

import yaml

from benchmarl.environments import task_config_registry
from benchmarl.reporting.grouping import label_runs
from benchmarl.reporting.sources import parse_run
from benchmarl.storage.status_files import Status

ROOT = Path(__file__).parents[2]


def points(values, best=None, interval=100, **metrics):
    """Return a run's JSON node, in which each value is the mean of two episodes."""
    run = {
        f"step_{i}": {
            "step_count": (i + 1) * interval,
            "return": [value - 1, value + 1],
            **{name: [own[i]] for name, own in metrics.items()},
        }
        for i, value in enumerate(values)
    }
    return run if best is None else run | {"absolute_metrics": {"return": [best - 1, best + 1]}}


def write_json(path, runs, environment="vmas"):
    """Write a file in marl-eval's format, from nodes by algorithm, task and seed."""
    data = {}
    for (algorithm, task, seed), run in runs.items():
        data.setdefault(task, {}).setdefault(algorithm, {})[f"seed_{seed}"] = run
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({environment: data}))
    return path


def grid(means, tasks=("a", "b"), seeds=range(5)):
    """Return nodes for a full grid. A run ends at its algorithm's mean plus a tenth of its seed."""
    return {
        (algorithm, task, seed): points([0, mean + seed / 10])
        for algorithm, mean in means.items()
        for task in tasks
        for seed in seeds
    }


def write_run(folder, seed, run, changes=(), version=3, **status):
    """Write our run folder for MAPPO on balance. `changes` is like {"experiment.lr": 1}."""
    folder = Path(folder)
    config = yaml.safe_load((ROOT / f"test/fixtures/format_{version}/config.yaml").read_text())
    for name, value in dict(changes).items():
        section, field = name.split(".", 1)
        config[section]["fields"][field] = value
    write_json(folder / f"{folder.name}.json", {("mappo", "balance", seed): run})
    (folder / "config.yaml").write_text(yaml.dump(config | {"name": folder.name, "seed": seed}))
    frames = max(point.get("step_count", 0) for point in run.values())
    Status(**{"frames": frames, "budget": frames, "is_concluded": True, **status}).write(folder)


def write_family_run(folder, task, seed, node, changes=(), algorithm="mappo", **status):
    """Write our run folder for a packaged task, such as "rware/tiny_4ag", with default options.

    A value of ... in `changes` removes the option, as in a run from before it existed.
    """
    folder, (family, name) = Path(folder), task.split("/")
    config = yaml.safe_load((ROOT / "test/fixtures/released_foraging/config.yaml").read_text())
    member = task_config_registry[task]
    cls, fields = member.associated_class(), member.get_from_yaml().config
    config["task"] = {
        "class": f"{cls.__module__}:{cls.__name__}",
        "name": member.name,
        "fields": fields,
    }
    for key, value in dict(changes).items():
        section, field = key.split(".", 1)
        config[section]["fields"][field] = value
        if value is ...:
            del config[section]["fields"][field]
    write_json(folder / f"{folder.name}.json", {(algorithm, name, seed): node}, family)
    (folder / "config.yaml").write_text(yaml.dump(config | {"name": folder.name, "seed": seed}))
    frames = max(point.get("step_count", 0) for point in node.values())
    Status(**{"frames": frames, "budget": frames, "is_concluded": True, **status}).write(folder)


def make_labeled_runs(nodes):
    """Return labeled runs from nodes by algorithm, task and seed, without writing a file."""
    runs = [parse_run(("e", t, a, str(s)), n, Path(), Path()) for (a, t, s), n in nodes.items()]
    label_runs(runs)
    return runs


def get_warnings(report, kind):
    return [warning.text for warning in report.notes if warning.kind == kind]


def group_seeds_by_method(report):
    return {method: sorted(seeds) for (method, _, _), seeds in report.scores.items()}


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Page(html.parser.HTMLParser):
    """The tags, links and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text
