"""Print the test folders whose slow tests a change can affect, one on each line.

Usage: python .ci/affected_tests.py [BASE]. The change is the difference between BASE and HEAD.
Without a BASE that git knows, every folder is printed.
"""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# These packages sit on top of a run, so a change to one affects its own tests and a few others.
# Any other source file is in the path of every run.
OUTER_PACKAGES = {
    "benchmark": ["benchmark", "cli", "tuning", "manual"],
    "cli": ["cli", "benchmark", "configuration", "experiment", "tuning", "manual"],
    "evaluation": ["evaluation", "cli", "data", "policies", "rollout", "manual"],
    "monitoring": ["monitoring", "benchmark", "experiment", "reporting", "tuning", "manual"],
    "reporting": ["reporting", "benchmark", "evaluation", "tuning", "manual"],
    "tuning": ["tuning", "manual"],
}
OTHER_FOLDERS = {
    "benchmarks": ["reporting"],
    "docs": ["manual", "reporting"],
    "examples": ["cli", "experiment", "manual"],
    "fine_tuned": ["configuration", "reporting", "algorithms"],
}


def find_affected_folders(changed_files: Iterable[str], test_folders: Iterable[str]) -> set[str]:
    """Return the names of the folders in `test/` that these files can affect."""
    everything, affected = set(test_folders), set()
    for file in changed_files:
        top, inner, *_ = [*Path(file).parts, ""]
        if top == "benchmarl" and inner in OUTER_PACKAGES:
            affected.update(OUTER_PACKAGES[inner])
        elif top == "test" and inner in everything:
            affected.add(inner)
        elif top in OTHER_FOLDERS:
            affected.update(OTHER_FOLDERS[top])
        elif file.endswith(".md") or file == "mkdocs.yml":
            affected.add("manual")
        else:
            return everything
    return affected


def main() -> None:
    folders = {path.parent.name for path in ROOT.glob("test/*/test_*.py")}
    if len(sys.argv) > 1:
        command = ["git", "diff", "--name-only", "--no-renames", "-z", sys.argv[1], "HEAD", "--"]
        diff = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if diff.returncode == 0:
            folders = find_affected_folders(filter(None, diff.stdout.split("\0")), folders)
    for folder in sorted(folders):
        print(f"test/{folder}")


if __name__ == "__main__":
    main()
