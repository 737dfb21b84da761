"""Open a local HTML file in headless Chromium, to check what a reader would see."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder

import pytest

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

OFFLINE_FLAGS = (
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-extensions",
    "--disable-sync",
    "--no-first-run",
)
VOID_ELEMENTS = set("area base br col embed hr img input link meta source track wbr".split())  # noqa: SIM905


class Page:
    """The DOM of a loaded page.

    Attributes:
        html: The DOM as Chromium serializes it.
        root: The same as an element tree, for `find`, `findall` and `iter`.
    """

    def __init__(self, html: str) -> None:
        self.html = html
        parser = _TreeParser()
        parser.feed(html)
        self.root: Element = parser.builder.close()

    def texts(self, path: str) -> list[str]:
        """Return the text of each element that matches, as in `h2` or `table[@id='a']//td`."""
        found = self.root.iterfind(f".//{path}")
        return [" ".join("".join(element.itertext()).split()) for element in found]

    @property
    def text(self) -> str:
        """The text of the whole body."""
        return self.texts("body")[0]


def open_page(
    file: str | Path, screenshot: str | Path | None = None, size: tuple[int, int] = (1200, 2400)
) -> Page:
    """Load a file, and return its DOM. The browser can resolve no host name or address.

    Args:
        file: The HTML file.
        screenshot: Where to save a PNG of the window, if one is wanted.
        size: The window's width and height in pixels.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", "--headless", "--disable-gpu", "--hide-scrollbars", *OFFLINE_FLAGS]
        command += [f"--user-data-dir={profile}", f"--window-size={size[0]},{size[1]}"]
        if os.geteuid() == 0:
            command.append("--no-sandbox")  # Chromium does not start as root without it.
        if screenshot is not None:
            command.append(f"--screenshot={Path(screenshot).resolve()}")
        command += ["--dump-dom", Path(file).resolve(strict=True).as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180)
    assert done.returncode == 0 and done.stdout, done.stderr
    return Page(done.stdout)


class _TreeParser(HTMLParser):
    """Builds the tree of a serialized DOM, in which all but the void elements are closed."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.builder.start(tag, {name: value or "" for name, value in attrs})
        if tag in VOID_ELEMENTS:
            self.builder.end(tag)

    def handle_endtag(self, tag: str) -> None:
        self.builder.end(tag)

    def handle_data(self, data: str) -> None:
        self.builder.data(data)
