"""From results to statistics, figures and one page. It reads files, and needs no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarl.reporting.report import Report, write_report

__all__ = ["Report", "write_report"]


def __getattr__(name: str) -> Any:
    # `benchmarl status` should not wait for SciPy and Matplotlib.
    if name in __all__:
        from benchmarl.reporting import report

        return getattr(report, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
