"""Read `report.yaml`, in which a user names, orders and colors a report's methods and tasks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from matplotlib import colors

from benchmarl.configuration.fields import PathLike, check_value
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.reporting.figures import BANDS, PaperFormat
from benchmarl.storage.outputs import FileInTheWayError, make_file_output

LAYOUT = "report.yaml"
_AUTO = "auto"
_NOTHING = (None, "", "null", "~")
_SECTIONS = {"methods": ("name", "color"), "tasks": ("name",), "plots": ("name",)}
# The bounds catch a width in centimeters or points.
_SIZES: dict[str, dict[str, float]] = {
    "column_width": {"at_least": 1.5, "at_most": 8},
    "page_width": {"at_least": 3, "at_most": 12},
    "font_size": {"at_least": 5, "at_most": 14},
}
_KEYS = (*_SECTIONS, "baseline", "bands", "columns", *_SIZES)
_TEMPLATE = """\
# Edit this file, and run `benchmarl report` again. Once it is edited, it is never rewritten.

# The methods, in the order of the tables and legends. Change `name`, and keep the line above it.
# A color is a name such as teal, or a code in quotes such as "#0077bb".
{methods}
# The tasks in their order, each with the name to show.
{tasks}
# The method that the others are compared with.
baseline:

# Logged metrics to plot against frames, each with its axis label, as in `entropy: Policy entropy`.
plots:

# The bands around a task's curves: confidence (95%), or standard_error.
bands: {paper.bands}

# How many columns of a paper each figure spans: 1, 2, or auto for 2 if it has several panels.
columns: auto
column_width: {paper.column_width:g}  # In inches.
page_width: {paper.page_width:g}
font_size: {paper.font_size:g}  # In points.
"""


@dataclasses.dataclass(frozen=True)
class Entry:
    """How to show a method, a task or a metric. None keeps the default."""

    name: str | None = None
    color: str | None = None


@dataclasses.dataclass
class Layout:
    """The content of a layout file.

    Attributes:
        source: What to call the layout in messages.
        path: The file, if there is one.
        methods: The entries in their order, by a key that selects methods.
        tasks: The same for tasks.
        plots: The logged metrics to plot, by name.
        baseline: The key or the name of the method that the others are compared with.
        paper: The sizes of the figures.
    """

    source: str = "layout"
    path: Path | None = None
    methods: dict[str, Entry] = dataclasses.field(default_factory=dict)
    tasks: dict[str, Entry] = dataclasses.field(default_factory=dict)
    plots: dict[str, Entry] = dataclasses.field(default_factory=dict)
    baseline: str | None = None
    paper: PaperFormat = dataclasses.field(default_factory=PaperFormat)


def load_layout(
    given: PathLike | Mapping[str, Any] | None, folders: Iterable[Path]
) -> Layout | None:
    """Return the given layout, or else the first one in `folders` that a user wrote or edited.

    Raises:
        ConfigError: The layout cannot be read, or has an unknown key or an invalid value.
    """
    if isinstance(given, Mapping):
        return _parse(given, Layout())
    if given is None:
        given = next(filter(_is_users, (folder / LAYOUT for folder in folders)), None)
        if given is None:
            return None
    path = Path(given).expanduser()
    return _parse(_read(path), Layout(str(path), path))


def write_template(folder: Path, methods: Sequence[str], tasks: Sequence[str]) -> None:
    """Write a layout that lists the labels and changes nothing, unless a user's file is there."""

    def dump(name: str, entries: Mapping[str, Any]) -> str:
        return yaml.safe_dump({name: entries}, sort_keys=False, allow_unicode=True, width=10_000)

    text = _TEMPLATE.format(
        methods=dump("methods", {label: {"name": label, "color": _AUTO} for label in methods}),
        tasks=dump("tasks", {label: label for label in tasks}),
        paper=PaperFormat(),
    )
    with contextlib.suppress(FileInTheWayError):
        make_file_output(folder / LAYOUT).write({LAYOUT: text.encode()})


def _is_users(path: Path) -> bool:
    """Return whether there is a file, and it is not a template as we wrote it."""
    try:
        make_file_output(path).check()
    except FileInTheWayError:
        return os.path.lexists(path)
    return False


class _TextLoader(yaml.BaseLoader):
    """Reads all values as text, so that `No` and `1.10` can be names. Refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if len(mapping) < len(keys):
            raise yaml.YAMLError(f"{max(keys, key=keys.count)!r} is listed twice")
        return mapping


def _read(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        _refuse_accidental_comments(path, text)
        return yaml.load(text, _TextLoader)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read as UTF-8 text: {error}.") from error
    except yaml.YAMLError as error:
        problem = re.sub(r'in "<unicode string>", ', "at ", str(error))
        raise ConfigError(
            f"{path} cannot be read as YAML: {problem}\nIndent with spaces, and put a name in "
            "quotes if it has a colon or begins with a symbol."
        ) from error


def _refuse_accidental_comments(path: Path, text: str) -> None:
    """Raise an error for `color: #ff0000` or `name: Run #2`, whose ends YAML would drop."""
    pattern = re.compile(r"[ \t]+(#(?:\d+|[0-9a-fA-F]{3}|[0-9a-fA-F]{6,8}))\b")
    for token in yaml.scan(text, _TextLoader):
        is_unquoted = isinstance(token, yaml.ValueToken) or getattr(token, "plain", False)
        if is_unquoted and (end := token.end_mark) and (match := pattern.match(text, end.index)):
            raise ConfigError(
                f"{path}, line {end.line + 1}: YAML reads {match[1]} as a comment. "
                f'Put the whole value in quotes, as in "{match[1]}".'
            )


def _parse(content: Any, layout: Layout) -> Layout:
    """Fill `layout` from a file's content."""
    try:
        content = _check_keys({} if content is None else content, _KEYS, "the top level")
        for section, fields in _SECTIONS.items():
            setattr(layout, section, _parse_section(section, content.get(section), fields))
        layout.baseline = _parse_text(content.get("baseline"), "baseline")
        paper: dict[str, Any] = {}
        for name, rules in _SIZES.items():
            if text := _parse_text(content.get(name), name):
                paper[name] = check_value(name, text, float, rules)
        if text := _parse_text(content.get("bands"), "bands"):
            paper["bands"] = check_value("bands", text, str, {"choices": BANDS})
        columns = _parse_text(content.get("columns"), "columns") or _AUTO
        if check_value("columns", columns, str, {"choices": (_AUTO, "1", "2")}) != _AUTO:
            paper["columns"] = int(columns)
    except ConfigError as error:
        raise ConfigError(f"{layout.source}: {error}") from None
    layout.paper = PaperFormat(**paper)
    return layout


def _check_keys(content: Any, known: Sequence[str], where: str) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise ConfigError(f"{where} must have `key: value` lines, with {', '.join(known)}.")
    for key in content:
        if key not in known:
            raise ConfigError(f"{where} has no key {key!r}. {suggest_nearest(str(key), known)}")
    return content


def _parse_section(section: str, content: Any, fields: Sequence[str]) -> dict[str, Entry]:
    """Parse a mapping of entries, or a list or a single one of their keys."""
    if content in _NOTHING:
        return {}
    pairs: list[tuple[Any, Any]] = []
    for item in content if isinstance(content, list | tuple) else [content]:
        pairs += item.items() if isinstance(item, Mapping) else [(item, None)]
    entries: dict[str, Entry] = {}
    for written_key, value in pairs:
        key = _parse_text(written_key, f"a key in {section}")
        if key is None or key in entries:
            raise ConfigError(f"{section} has an empty key, or lists {key!r} twice.")
        where = f"{key!r} in {section}"
        values = _check_keys(
            value if isinstance(value, Mapping) else {"name": value}, fields, where
        )
        name = _parse_text(values.get("name"), f"the name of {where}")
        entries[key] = Entry(name, _parse_color(values.get("color"), where))
    return entries


def _parse_text(value: Any, what: str) -> str | None:
    if value in _NOTHING:
        return None
    if not isinstance(value, str | int | float):
        raise ConfigError(f"{what} must be one value, not {value!r}. If it is text, quote it.")
    return " ".join(str(value).split()) or None


def _parse_color(value: Any, where: str) -> str | None:
    """Return a color as `#rrggbb`, which both Matplotlib and the page understand."""
    if value in (*_NOTHING, _AUTO):
        return None
    if isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{6}", value):
        value = f"#{value}"
    if not colors.is_color_like(value) or str(value).lower() == "none":
        nearest = suggest_nearest(str(value), [*colors.CSS4_COLORS, *colors.TABLEAU_COLORS])
        advice = nearest if nearest.endswith("?") else 'Write a name, or a code such as "#0077bb".'
        raise ConfigError(f"{value!r} is not a color, for {where}. {advice}")
    return colors.to_hex(value)
