"""Write a report into a folder that may also contain the user's own files."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from benchmarl.reporting import results_table
from benchmarl.storage.lock import make_sweep_lock
from benchmarl.storage.outputs import Output

PAGE, FIGURES = "report.html", "figures"
# Older reports have no record of their files' digests. They listed their figures in this file, and
# their other files are recognized by the patterns below.
_FIGURE_LIST = ".written"
_FOOTER = re.compile(rb"Written on [\d-]+ by benchmarl \S+</p>\s*</body>\s*</html>\s*\Z")
_LATEX = re.compile(
    rb"(% .*\n)+(\\ifdefined.*\n)*(\\begin\{table\*?\}.*\n(\\.*\n){6})?"
    rb"\\begin\{tabular\}\{l.*\}\n\\toprule\n(Task|Method|Algorithm) & .*\n"
    rb"\\midrule\n(.* \\\\\n)*\\bottomrule\n\\end\{tabular\}(\}\n\\end\{table\*?\})?\n"
)
_CSV_STARTS = {
    "summary.csv": b"entry,task,metric,statistic,score,low,high,runs,seeds",
    "runs.csv": b"entry,task,seed,counted,state,frames,seconds,metric,score,file",
    results_table.CSV: ",".join(results_table.CSV_COLUMNS).encode(),
}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, and remove an earlier report's figures so that none is taken for current."""
    output = Output(folder, PAGE, "choose another folder (--output)", _has_our_layout)
    output.check(files)  # Checking first means that an error leaves not even a lock file.
    with make_sweep_lock(folder):
        names = [_FIGURE_LIST, *(path.name for path in (folder / FIGURES).glob("*.p??"))]
        output.write(files, replaces=[f"{FIGURES}/{name}" for name in names])


def _has_our_layout(path: Path) -> bool:
    """Return whether a file without a recorded digest looks like part of an earlier report."""
    content = path.read_bytes()
    if path.name == PAGE:
        return bool(_FOOTER.search(content))
    if path.name in _CSV_STARTS:
        rows = csv.reader(io.StringIO(content.decode("utf-8"), newline=""))
        is_complete = content.endswith(b"\r\n") and len(set(map(len, rows))) == 1
        return content.startswith(_CSV_STARTS[path.name]) and is_complete
    if path.suffix == ".tex":
        return bool(_LATEX.fullmatch(content))
    return path.name in (
        _FIGURE_LIST,
        *path.with_name(_FIGURE_LIST).read_text(encoding="utf-8").split(),
    )
