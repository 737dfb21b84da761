"""The manual's code runs, prints what the pages show, and names only things that exist."""

import ast
import importlib
import itertools
import json
import re

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from benchmarl.cli.commands import main
from benchmarl.cli.parser import build_parser
from benchmarl.configuration.overrides import normalize_overrides
from benchmarl.experiment import ExperimentConfig
from support.manual_pages import MARKERS, PAGES, ROOT, has_code_to_run, read_blocks
from support.processes import python

RUNNER = ROOT / "test" / "support" / "run_manual_page.py"
FAST_PAGES = ("docs/losses.md", "docs/callbacks.md", "docs/concepts/batches.md")
BLOCKS = [block for page in PAGES for block in read_blocks(page)]
FRAGMENTS = [block for block in BLOCKS if block.marker == "fragment"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in FAST_PAGES else pytest.mark.slow)
        for page in PAGES
        if has_code_to_run(page)
    ],
)
def test_a_page_runs_from_top_to_bottom(page):
    python(RUNNER, page)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(b.marker == "output at full size" for b in read_blocks(page))],
)
def test_a_page_prints_what_it_shows_at_full_size(page):
    python(RUNNER, page, "--full-size")


def test_every_block_has_a_known_language_and_marker():
    for block in BLOCKS:
        assert block.language in ("python", "sh", "yaml", "json", "latex", "text", ""), block.place
        assert block.marker in MARKERS, block.place


def test_data_blocks_parse():
    parsers = {"json": json.loads, "yaml": yaml.safe_load}
    for block in BLOCKS:
        if block.language in parsers:
            parsers[block.language](block.code)


def test_python_blocks_use_only_imports_and_options_that_exist():
    for block in BLOCKS:
        if block.language == "python":
            check_python(block)


def check_python(block):
    imported = {}
    for node in ast.walk(ast.parse(block.code, block.place)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("benchmarl"):
            module = importlib.import_module(node.module)
            imported |= {alias.name: getattr(module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            fields = getattr(imported.get(node.func.id), "__dataclass_fields__", None)
            for keyword in node.keywords if fields else []:
                assert keyword.arg in (None, *fields), f"{block.place}: {keyword.arg}"


@pytest.mark.parametrize(
    "block",
    [block for block in FRAGMENTS if block.language == "sh" and "benchmarl" in block.code],
    ids=lambda block: block.place,
)
def test_commands_that_are_not_run_have_valid_flags_and_overrides(block, monkeypatch):
    for words in block.split_commands():
        if words[:2] == ["python", "benchmarl/run.py"]:
            check_command("run", words[2:])
        elif words[0] == "benchmarl":
            words = ["1" if word.startswith("$") else word for word in words if word != "&"]
            check_command(words[1], words[2:])


def check_command(command, arguments):
    overrides = [word for word in arguments if "=" in word]
    flags = [word for word in arguments if word not in overrides and word != "-m"]
    build_parser().parse_args([command, *flags])
    if command in ("run", "sweep") and "--from" not in flags:
        # This plugin pins an old Optuna, so it cannot be installed beside the package's.
        overrides = [word for word in overrides if not re.match("hydra[./]sweeper", word)]
        # Only a sweep expands a pattern, such as task=bsuite/*.
        overrides = [normalize_overrides([w, "-m"])[0] if "*" in w else w for w in overrides]
        main(["run", *itertools.chain(*map(take_one_value, overrides)), "--cfg", "job"])


def take_one_value(override):
    """Return an override with one of its swept values, or nothing for a search interval."""
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_sweep_override():
        return [override]
    if parsed.is_interval_sweep():
        return []
    return [f"{parsed.get_key_element()}={next(parsed.sweep_string_iterator())}"]


def test_every_experiment_option_that_a_page_names_exists():
    fields = ExperimentConfig.__dataclass_fields__
    for page in PAGES:
        text = (ROOT / page).read_text(encoding="utf-8")
        for name in re.findall(r"\bexperiment\.([a-z_]+)(?:\.[\w.]+)?=", text):
            assert name in fields, f"{page}: experiment.{name}"


def test_every_message_on_the_troubleshooting_page_is_in_the_source():
    texts = "\n".join(
        node.value
        for path in (ROOT / "benchmarl").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    messages = re.findall(r'^### "(.+)"$', page, re.MULTILINE)
    assert messages
    parts = [part.strip() for message in messages for part in message.split("...")]
    assert [part for part in parts if part not in texts] == []
