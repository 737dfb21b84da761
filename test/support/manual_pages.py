"""Reads the code blocks of the manual's pages. CONTRIBUTING.md describes their markers."""

import dataclasses
import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
# These quote the source or give the commands of long benchmarks, so all their blocks are fragments.
PAGES_OF_FRAGMENTS = (
    "CONTRIBUTING.md",
    "docs/architecture.md",
    "docs/concepts/iteration.md",
    "docs/performance.md",
    "docs/presets.md",
)
MARKERS = ("", "fragment", "fails", "output", "output at full size")

_BLOCK = re.compile(
    r"^(?: *<!-- test: (?P<marker>[^\n]*) -->\n)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Block:
    """A fenced code block, with the marker in the comment above it."""

    place: str
    language: str
    marker: str
    code: str

    @property
    def file_name(self):
        """The file that the reader should save the block as, or None."""
        match = re.match(r"[#%] file: (\S+)\n", self.code)
        return match[1] if match else None

    def split_commands(self):
        """Return the words of each command of a shell block."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def read_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = []
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("code"))
        marker = "fragment" if page in PAGES_OF_FRAGMENTS else match["marker"] or ""
        code = textwrap.dedent(match["code"])
        blocks.append(Block(f"{page}:{line}", match["language"], marker, code))
    return blocks


def has_code_to_run(page):
    return any(
        block.language in ("python", "sh") and block.marker != "fragment"
        for block in read_blocks(page)
    )
