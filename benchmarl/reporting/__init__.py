"""Turn the results of many runs into statistics, figures, tables and one HTML page.

A *method* is an algorithm together with its settings, and a *cell* is the runs (seeds) of one
method on one task. `report.write_report` calls the stages in this order:

1. `sources` finds the runs. `marl_eval` parses their JSON files, and `epymarl` Sacred's folders.
2. `grouping` decides which runs are seeds of one method on one task.
3. `main_metrics` chooses each task's metric, and `rate_scales` converts win rates.
4. `arrangement` applies the user's `layout`, and `run_selection` chooses the runs that count.
5. `analysis` scores, ranks and compares the methods, with `estimators` and `rank_test`.
   `results_table` compares them on each task, with `welch`. `published` puts them beside a paper's
   figures, and `logged_metrics` reads their training metrics.
6. `summary`, `exports` and `page` present the result, and `folder` writes the files.

bsuite runs take another way after `grouping`: `bsuite_scores` has bsuite's formulas, and
`bsuite_results` makes their tables and the radar plot.

This package only reads files, and does not import torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarl.reporting.published import PublishedRow, compare_with_published
    from benchmarl.reporting.report import Report, write_report

__all__ = ["PublishedRow", "Report", "compare_with_published", "write_report"]


def __getattr__(name: str) -> Any:
    # The import is lazy so that `benchmarl status` does not wait for SciPy and Matplotlib.
    if name in __all__:
        from benchmarl.reporting import published, report

        return getattr(published if "published" in name.lower() else report, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
