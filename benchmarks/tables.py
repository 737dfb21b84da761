"""Render the docs' tables and the README's headline figures from `benchmarks/results`.

    python benchmarks/tables.py [--check]

It replaces the text between `<!-- generated: NAME -->` and `<!-- end generated -->` in each page.
"""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from result_files import ROOT, Figures, Measurement, read_measurements

PAGES = ("README.md", "docs/performance.md", "docs/presets.md", "docs/bsuite.md")
# Scripts use these row labels, and the derived figures below look them up.
UPSTREAM_MAPPO = "BenchMARL's `mappo`"
UPSTREAM_DEFAULTS = "BenchMARL's defaults"
UPSTREAM_TUNED = "BenchMARL with the preset's settings, as far as it has them"
TUNED_COLD, TUNED_WARM = "`preset=tuned`, cold cache", "`preset=tuned`, warm cache"
JAX_ROW = "`small` in JAX"
SCALED_DOWN = "scaled down"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)

# For each results file: the header of the row labels, and each column's header and template.
# A cell is empty if its row lacks a figure of the template, and an empty column is left out.
TABLES: dict[str, tuple[str, dict[str, str]]] = {
    "speed": (
        "Workload",
        {
            "BenchMARL, s": "{upstream_seconds:.2f}",
            "Ours, s": "{seconds:.3f}",
            "Speedup (range)": "{speedup:.1f} ({speedup_min:.1f} to {speedup_max:.1f})",
            "BenchMARL, MB": "{upstream_megabytes:.0f}",
            "Ours, MB": "{megabytes:.0f}",
            "Cold start, s": "{cold_start_seconds:.0f}",
        },
    ),
    "bsuite": (
        "Experiment",
        {
            "MLP": "{mlp:.2f}",
            "GRU": "{gru:.2f}",
            "Episodes a run": "{episodes:,}",
            "Settings": "{coverage}",
        },
    ),
    "arithmetic": (
        "Work",
        {
            "GFLOP per iteration": "{gflop_per_iteration:.3g}",
            "GFLOP/s": "{gflops:.0f}",
            "Share of the peak": "{percent_of_peak:.0f}%",
        },
    ),
    "overhead": (
        "Algorithm and task",
        {
            "Iteration, ms": "{iteration_milliseconds:.1f}",
            "Outside compiled code, ms": "{outside_milliseconds:.1f}",
        },
    ),
    "startup": (
        "Workload",
        {
            "Import, s": "{import_seconds:.1f}",
            "Warm start, s": "{warm_start_seconds:.1f}",
            "Difference, s": "{extra_seconds:.1f}",
        },
    ),
    "algorithms": (
        "Algorithm",
        {"Frames/s": "{frames_per_second:,.0f}", "Relative to BenchMARL's MAPPO": "{relative:.1f}"},
    ),
    "collection": (
        "Tasks",
        {
            "BenchMARL, ms per step": "{upstream_milliseconds:.2f}",
            "Ours, ms per step": "{milliseconds:.2f}",
            "Speedup": "{speedup:.3g}",
            "Range of speedups": "{speedup_min:.3g} to {speedup_max:.3g}",
        },
    ),
    "unbatched": (
        "Collection",
        {
            "Relative time, median (quartiles)": "{ratio:.2f} ({ratio_q1:.2f} to {ratio_q3:.2f})",
            "Relative time, range of the medians of several runs": (
                "{ratio_min:.2f} to {ratio_max:.2f}"
            ),
        },
    ),
    "smax": (
        "Networks",
        {
            "Ours, frames/s": "{frames_per_second:,.0f}",
            "JAX, frames/s": "{jax_frames_per_second:,.0f}",
            "Our time over JAX's (range)": "{ratio:.2f} ({ratio_min:.2f} to {ratio_max:.2f})",
            "Cold start, s": "{cold_start_seconds:.0f}",
            "Warm start, s": "{warm_start_seconds:.0f}",
        },
    ),
    "acting": (
        "Policy",
        {
            "Network alone, µs": "{network_microseconds:.0f}",
            "Overhead of `act`, µs": "{overhead_microseconds:.0f}",
        },
    ),
    "serving": (
        "Policy",
        {
            "Round trip, ms": "{round_trip_milliseconds:.2f}",
            "Added to `act`, ms": "{added_milliseconds:.2f}",
            "Requests per second, 64 clients": "{requests_per_second:,.0f}",
            "Server's memory under that load, MB": "{first_megabytes:.0f} to {last_megabytes:.0f}",
        },
    ),
    "scaling": (
        "Environments and frames per batch",
        {
            "Iteration, s": "{seconds:.2f}",
            "Relative time": "{relative_time:.1f}",
            "Peak memory, MB": "{megabytes:.0f}",
            "Relative memory": "{relative_memory:.1f}",
        },
    ),
    "sweep": (
        "Sweep",
        {"Rounds": "{rounds}", "Speedup with 2 workers": "{speedup_min:.2f} to {speedup_max:.2f}"},
    ),
    "tuning": (
        "Problem",
        {
            "Studies": "{studies}",
            "Frames, in full runs": "{full_runs:.1f}",
            "Random search's": "{random_runs:.1f}",
            "`tune`": "{tune:.3f}",
            "Random, 2 seeds a draw": "{random_two:.3f}",
            "Gain over it (studies won)": (
                "{gain_random_two:+.3f} ± {margin_random_two:.3f} ({wins_random_two})"
            ),
            "Random, 1 seed a draw": "{random_one:.3f}",
            "Gain over that (studies won)": (
                "{gain_random_one:+.3f} ± {margin_random_one:.3f} ({wins_random_one})"
            ),
        },
    ),
    "distributed": (
        "Run",
        {
            "One process, s": "{one_seconds:.2f}",
            "Its collection, s": "{one_collection_seconds:.2f}",
            "Two ranks, s": "{two_seconds:.2f}",
            "Their collection, s": "{two_collection_seconds:.2f}",
            "Speed-up": "{speedup:.2f}",
            "By round": "{rounds:.2f}",
        },
    ),
    "together": (
        "Runs",
        {
            "Separate, s": "{separate_seconds:.0f}",
            "Together, s": "{seconds:.0f}",
            "Relative time": "{relative_time:.2f}",
            "Separate, CPU s": "{separate_cpu_seconds:.0f}",
            "Together, CPU s": "{cpu_seconds:.0f}",
            "Relative CPU time": "{relative_cpu_time:.2f}",
            "Separate, MB": "{separate_megabytes:,.0f}",
            "Together, MB": "{megabytes:,.0f}",
            "Relative memory": "{relative_memory:.2f}",
        },
    ),
    "report": ("Report", {"Seconds": "{seconds:.0f}", "Peak memory, MB": "{megabytes:.0f}"}),
    "memory": ("Workload and iteration", {"Resident memory, MB": "{megabytes:.0f}"}),
    "many_agents": (
        "Algorithm and team",
        {"Memory, MB": "{megabytes:.0f}", "Relative memory": "{relative_memory:.1f}"},
    ),
    "replay": (
        "Algorithm",
        {
            "BenchMARL, bytes per frame": "{upstream_bytes:.0f}",
            "Ours, bytes per frame": "{bytes:.0f}",
            "Ratio": "{ratio:.2f}",
        },
    ),
    "replay_saving": (
        "Buffer",
        {
            "Size, MB": "{megabytes:.0f}",
            "Extra resident memory while saving, MB": "{extra_megabytes:.0f}",
        },
    ),
    "learning": (
        "Algorithm",
        {
            "Frames until the mean passes the threshold": "{frames_to_threshold:,}",
            "Total frames": "{frames:,}",
            "Final return, mean": "{mean_return:.1f}",
            "Final return by seed": "{returns:.1f}",
        },
    ),
    "offline": (
        "Algorithm and option",
        {
            "Recorded": "{recorded:.1f}",
            "Without the option": "{plain_returns:.1f}",
            "With it": "{offline_returns:.1f}",
        },
    ),
    "cost_budget": (
        "Algorithm",
        {
            "Best policy's return": "{best_return:.1f}",
            "Its cost": "{best_episode_cost:.1f}",
            "Final policy's return": "{final_return:.1f}",
            "Its final cost": "{final_episode_cost:.1f}",
        },
    ),
    "tuned_time": (
        "MAPPO on `vmas/balance`",
        {
            "Seconds, median": "{median_seconds:.3g}",
            "Seconds by seed": "{seconds:.3g}",
            "Speedup": "{speedup:.0f}",
        },
    ),
    "tuned_return": (
        "Task",
        {
            "`preset=tuned`, within 2 minutes": "{tuned_returns:.3g}",
            "Our defaults, within 10 minutes": "{default_returns:.3g}",
        },
    ),
    "gridworlds": (
        "Task",
        {
            "`torch`, frames/s": "{frames_per_second:,.0f}",
            "`original`, frames/s": "{original_per_second:,.0f}",
            "Speedup": "{speedup:,.1f}",
        },
    ),
    "gpu": (
        "Work",
        {
            "Ours, frames/s": "{frames_per_second:,.0f}",
            "Peer": "{peer}",
            "Peer, frames/s": "{peer_frames_per_second:,.0f}",
            "Ratio": "{ratio:.3g}",
            "Target": "{target}",
            "Tests passed, failed, skipped": "{tests_passed}, {tests_failed}, {tests_skipped}",
            "Result": "{result}",
        },
    ),
    "ties": (
        "Task",
        {"Steps with a tie": "{tie:.2f}%", "Steps that end differently": "{other_outcome:.2f}%"},
    ),
}


class _PerSeed(list):
    """A list that applies a format to each of its numbers."""

    def __format__(self, spec: str) -> str:
        return (" / " if "," in spec else ", ").join(format(value, spec) for value in self)


def format_cell(template: str, figures: Figures) -> str:
    """Fill a column's template, or return "" if the row lacks one of its figures."""
    values = {key: _PerSeed(v) if isinstance(v, list) else v for key, v in figures.items()}
    try:
        return template.format(**values)
    except KeyError:
        return ""


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose first row is the header."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def format_caption(measurement: Measurement) -> str:
    """Return the line that names a table's processor, versions, commit and commands."""
    parts = [measurement.processor or "Processor not recorded"]
    if measurement.cores is not None:
        parts.append("1 core" if measurement.cores == 1 else f"{measurement.cores} cores")
    if "torch" in measurement.versions:
        parts.append(f"torch {measurement.versions['torch']}")
    commands = " and ".join(f"`{command}`" for command in measurement.commands)
    return f"*{', '.join(parts)}, commit {measurement.commit}:* {commands}"


def render_results(name: str) -> str:
    """Return one captioned table for each measurement in a results file."""
    label_header, templates = TABLES[name]
    tables = []
    for measurement in read_measurements(name):
        if name == "algorithms":
            measurement = _add_relative_speeds(measurement)
        elif name == "gpu":  # A trial on smaller sizes says nothing about a GPU's speed.
            measurement.rows = {k: v for k, v in measurement.rows.items() if SCALED_DOWN not in k}
            if not measurement.rows:
                continue
        columns = {label_header: list(measurement.rows)}
        for header, template in templates.items():
            cells = [format_cell(template, figures) for figures in measurement.rows.values()]
            if any(cells):
                columns[header] = cells
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        tables.append(f"{format_caption(measurement)}\n\n{format_markdown(rows)}")
    return "\n\n".join(tables) or "*This has not been measured yet.*"


def _add_relative_speeds(measurement: Measurement) -> Measurement:
    """Add speeds relative to BenchMARL's. Absolute ones are shown only with their processor."""
    upstream = measurement.rows.get(UPSTREAM_MAPPO)
    rows = {}
    for label, figures in measurement.rows.items():
        rows[label] = dict(figures) if measurement.processor else {}
        if upstream:
            rows[label]["relative"] = figures["frames_per_second"] / upstream["frames_per_second"]
    return dataclasses.replace(measurement, rows=rows)


def render_references() -> str:
    """Return the table of the packaged reference results, which record their own platform."""
    from benchmarl.fine_tuned import remake  # This imports torch, which takes seconds.

    from benchmarl.reporting.reference import load_reference_runs

    on_vmas = (run for run in load_reference_runs() if run.family == "vmas")
    runs = sorted(on_vmas, key=remake.format_run_name)
    keys = ("processor", "threads", "torch")
    platforms = {tuple(run.status.platform[key] for key in keys) for run in runs}
    if len(platforms) > 1:
        sys.exit(f"The reference results mix platforms: {platforms}. Remake all on one machine.")
    ((processor, threads, torch_version),) = platforms
    minutes = [run.seconds / 60 for run in runs]
    caption = (
        f"*{processor.partition(' (')[0]}, {threads} thread per run, torch {torch_version}. "
        f"A run takes {min(minutes):.1f} to {max(minutes):.1f} minutes.*"
    )
    return f"{caption}\n\n{remake.format_table(runs)}"


def render_published() -> str:
    """Return the table of our reference results on the standard suites, beside the published."""
    from benchmarl.configuration.presets import fine_tuned_folder
    from benchmarl.reporting import compare_with_published
    from benchmarl.reporting.grouping import group_by
    from benchmarl.reporting.published import summarize_seeds
    from benchmarl.reporting.reference import load_reference_runs

    def format_summary(summary: Any) -> list[str]:
        estimates = (summary.maximum, summary.average) if summary else ()
        cells = [f"{x.value:.2f} ± {x.high - x.value:.2f}" for x in estimates]
        return [cell.removesuffix(" ± nan") for cell in cells] or ["", ""]

    found = compare_with_published(fine_tuned_folder() / "reference")
    published = {(row.preset, row.task, row.algorithm): row.published for row in found}
    runs = [run for run in load_reference_runs() if run.family != "vmas"]
    header = ["`preset=`", "`task=`", "`algorithm=`", "Million frames", "Maximum", "By seed"]
    rows = [[*header, "Published", "Average", "Published"]]
    for key, seeds in sorted(group_by(runs, lambda r: (r.preset, r.task, r.algorithm)).items()):
        seeds.sort(key=lambda run: int(run.seed))
        ours = summarize_seeds(seeds, seeds[0].main_metric)
        (maximum, average), theirs = format_summary(ours), format_summary(published.get(key))
        if published.get(key) and ours.frames < 0.99 * published[key].frames:
            theirs[1] = ""  # An average over a shorter run is another measure.
        by_seed = ", ".join(f"{value:.2f}" for value in ours.maximum_by_seed)
        names = [f"`{name}`" for name in key]
        frames = f"{ours.frames / 1e6:.3g}"
        rows.append([*names, frames, maximum, by_seed, theirs[0], average, theirs[1]])
    minutes = [run.seconds / 60 for run in runs if run.preset == "tuned"]
    processors = sorted({run.status.platform["processor"].partition(" (")[0] for run in runs})
    caption = (
        f"*{' and '.join(processors)}, 1 thread per run. With `preset=tuned`, a run trains for "
        f"{min(minutes):.1f} to {max(minutes):.1f} minutes.*"
    )
    return f"{caption}\n\n{format_markdown(rows)}"


def render_headline() -> str:
    """Return the README's bullets. Each range is over all processors that were measured."""
    speed = [figures for each in read_measurements("speed") for figures in each.rows.items()]
    speed += [figures for each in read_measurements("startup") for figures in each.rows.items()]

    def format_range(key: str, spec: str, label: str | None = None) -> str:
        values = [row[key] for name, row in speed if key in row and label in (None, name)]
        return " to ".join(dict.fromkeys(format(v, spec) for v in (min(values), max(values))))

    names = {str(each.processor).partition(" (")[0] for each in read_measurements("speed")}
    default = format_range("speedup", ".1f", "`default`")
    late, small, jax = (
        format_range("speedup", ".0f", row) for row in ("`late`", "`small`", JAX_ROW)
    )
    tuned = read_measurements("tuned_time")[0]
    speedups = {label: f"{figures['speedup']:.0f}" for label, figures in tuned.rows.items()}
    return (
        f"- On two cores of an {' or an '.join(sorted(names))}, "
        f"[an iteration](docs/performance.md#whole-iterations) is {default} times as fast as\n"
        f"  BenchMARL 1.5.2's with the default settings, and {late} times on a scenario of one's "
        "own whose episodes end early.\n"
        f"  With small networks it is {small} times as fast, where an IPPO loop that we wrote in "
        f"JAX on JaxMARL's environment\n  is {jax} times as fast.\n"
        f"- Start-up, which includes compiling, takes {format_range('cold_start_seconds', '.0f')} "
        f"s the first time, and {format_range('warm_start_seconds', '.0f')} s afterwards.\n"
        f"- With `preset=tuned`, MAPPO reaches a return of 50 on `vmas/balance` "
        f"[{speedups[TUNED_WARM]} times sooner](docs/presets.md#what-it-gains)\n"
        f"  than BenchMARL's defaults, or {speedups[TUNED_COLD]} times with a cold cache, on an "
        f"{tuned.processor}. Most of that gain\n"
        f"  is tuning: with the same settings, BenchMARL gets there {speedups[UPSTREAM_TUNED]} "
        f"times sooner too."
    )


_SPECIAL_BLOCKS: dict[str, Callable[[], str]] = {
    "headline": render_headline,
    "published": render_published,
    "references": render_references,
}


def render_page(text: str) -> str:
    """Return a page's text with every generated block rendered anew."""

    def replace(match: re.Match) -> str:
        start, name, end = match.groups()
        content = _SPECIAL_BLOCKS[name]() if name in _SPECIAL_BLOCKS else render_results(name)
        return f"{start}\n{content}\n\n{end}"

    return _BLOCK.sub(replace, text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--check", action="store_true", help="fail instead of changing a page")
    is_check = parser.parse_args(arguments).check
    for page in PAGES:
        path = Path(ROOT, page)
        text = path.read_text(encoding="utf-8")
        if (rendered := render_page(text)) == text:
            continue
        if is_check:
            sys.exit(f"{page} is out of date. Run `python benchmarks/tables.py`.")
        path.write_text(rendered, encoding="utf-8")
        print(f"Updated {page}.")


if __name__ == "__main__":
    main()
