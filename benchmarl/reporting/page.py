"""Render the report as one HTML file that needs no scripts and no network."""

from __future__ import annotations

import base64
import collections
import datetime
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

import benchmarl
from benchmarl import collapse
from benchmarl.configuration.presets import PRESET_KEY
from benchmarl.formatting import format_count, format_duration
from benchmarl.reporting.analysis import SIGNIFICANCE, Analysis
from benchmarl.reporting.bsuite_results import BsuiteSection
from benchmarl.reporting.exports import Drawing, FigureOptions, tabulate_ranking
from benchmarl.reporting.grouping import get_method_settings, group_by
from benchmarl.reporting.layout import Layout
from benchmarl.reporting.published import PublishedRow
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.results_table import ResultsTable
from benchmarl.reporting.summary import describe_score, describe_tuning
from benchmarl.reporting.tables import format_estimate
from benchmarl.storage.run_identity import (
    find_distinguishing_settings,
    format_label,
    round_settings,
    to_canonical_json,
)

MAX_VIDEO_MEGABYTES = 20


class Content(NamedTuple):
    """What a report says, apart from its figures. `layout` is the user's, if there is one."""

    analysis: Analysis
    summary: Sequence[str]
    table: ResultsTable
    warnings: ReportWarnings
    published: Sequence[PublishedRow]
    layout: Layout | None
    bsuite: BsuiteSection | None = None


def load_template(package: str) -> jinja2.Template:
    """Return a package's `page.html`, which escapes every value that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "", encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": lambda data: base64.b64encode(data).decode()}
    return environment.get_template("page.html")


def render_bsuite_page(bsuite: BsuiteSection, warnings: ReportWarnings) -> str:
    """Fill the template `page.html` for a report that has only bsuite runs."""
    return load_template("benchmarl.reporting").render(
        analysis=None,
        bsuite=bsuite,
        warnings=warnings,
        version=benchmarl.__version__,
        today=datetime.date.today(),
    )


def render_page(content: Content, drawings: Sequence[Drawing], options: FigureOptions) -> str:
    """Fill the template `page.html`. Figures and videos are embedded as data URLs."""
    analysis = content.analysis
    videos, n_videos_left_out = _collect_videos(analysis)
    return load_template("benchmarl.reporting").render(
        analysis=analysis,
        final=None if analysis.final is analysis else analysis.final,
        collapses=collapse,
        score_definition=describe_score(analysis),
        ranking=tabulate_ranking(analysis),
        significance_summary=content.summary,
        table=content.table,
        layout=content.layout,
        bsuite=content.bsuite,
        drawings=[drawing for drawing in drawings if not drawing.is_repeat],
        styles=options.styles,
        paper=options.paper,
        warnings=content.warnings,
        published=content.published,
        methods=list(_describe_methods(analysis)),
        tuning=describe_tuning(analysis),
        shared_settings=_find_shared_settings(analysis),
        platforms=_describe_platforms(analysis),
        videos=videos,
        n_videos_left_out=n_videos_left_out,
        significance=SIGNIFICANCE,
        version=benchmarl.__version__,
        today=datetime.date.today(),
        format_estimate=format_estimate,
        format_count=format_count,
    )


def _describe_methods(analysis: Analysis) -> Iterator[dict[str, Any]]:
    """Yield the rows of the table "What was run".

    A method's settings are compared with those of the other methods from the same library, and
    with those of the same algorithm's reference result.
    """
    methods = group_by(analysis.runs, lambda run: run.method)
    examples = [runs[0] for runs in methods.values()]
    user_runs = [run for run in examples if not run.is_reference]
    compared = list(group_by(user_runs, lambda run: run.origin).values())
    differing: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for reference in (run for run in examples if run.is_reference):
        differing[reference.method][PRESET_KEY] = reference.preset
        compared.append([reference, *(r for r in user_runs if r.algorithm == reference.algorithm)])
    for runs in compared:
        differences = find_distinguishing_settings(list(map(get_method_settings, runs)))
        for run, settings in zip(runs, round_settings(differences), strict=True):
            differing[run.method] |= settings
    for method in analysis.methods:
        runs = methods[method]
        differing[method].pop("algorithm", None)
        frames = sorted(run.frames for run in runs)
        seconds = sum(run.seconds for run in runs)
        yield {
            "name": method,
            "label": analysis.arrangement.method_labels.get(method, method),
            "runs": len(runs),
            "frames": " to ".join(dict.fromkeys(f"{frames[i]:,}" for i in (0, -1))),
            "time": format_duration(seconds) if math.isfinite(seconds) else "unknown",
            "settings": format_label("", differing[method]).strip()
            if runs[0].settings
            else "unknown",
        }


def _find_shared_settings(analysis: Analysis) -> dict[str, str]:
    """Return the settings that have the same value in all of the user's runs that have them."""
    values = collections.defaultdict(set)
    for run in (run for run, *_ in analysis.cells.values() if not run.is_reference):
        for name, value in get_method_settings(run).items():
            if not name.startswith("code."):  # A digest is informative only where it differs.
                values[name].add(to_canonical_json(value))
    return {name: seen.pop() for name, seen in sorted(values.items()) if len(seen) == 1}


def _describe_platforms(analysis: Analysis) -> list[dict[str, Any]]:
    """Return one row for each combination of hardware and library versions."""
    platforms = group_by(
        analysis.runs, lambda run: "; ".join(f"{k} {v}" for k, v in run.status.platform.items())
    )
    return [
        {
            "text": text or "unknown",
            "runs": len(runs),
            "methods": list(group_by(runs, lambda run: run.method)),
        }
        for text, runs in platforms.items()
    ]


def _collect_videos(analysis: Analysis) -> tuple[list[dict[str, Any]], int]:
    """Return one video per cell, and the number of videos that exceeded the size limit.

    The video is from the first seed that has one. The best seed's would be cherry-picked.
    """
    videos, bytes_left, n_left_out = [], MAX_VIDEO_MEGABYTES * 1e6, 0
    for (method, task), runs in analysis.cells.items():
        for run in runs:
            if (path := run.find_video()) is None:
                continue
            if (size := path.stat().st_size) > bytes_left:
                n_left_out += 1
            else:
                bytes_left -= size
                caption = f"{method} on {task}, seed {run.seed}"
                videos.append({"caption": caption, "data": path.read_bytes()})
            break
    return videos, n_left_out
