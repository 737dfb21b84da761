"""The cache of compiled code."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarl.compilation.cache import cache_folder, load_or_build
from benchmarl.compilation.ir.graph import BackendUnavailable
from support.helpers import python, trained

SLOW_WRITER = """
import os, signal, sys, time
from pathlib import Path
from benchmarl.compilation.cache import load_or_build

def write(path):
    Path(f"writer {os.getpid()}").touch()
    path.write_text("half")
    if "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(2)
    path.write_text("whole")

print(load_or_build("entry", write, Path.read_text))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "my caché"))
    return tmp_path / "my caché"


def load_entry(identity, content):
    return load_or_build(identity, lambda path: path.write_text(content), Path.read_text)


@pytest.mark.slow
def test_one_of_several_concurrent_processes_builds_an_entry_and_all_read_it(folder):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: python("-c", SLOW_WRITER).stdout, range(3)))
    assert results == ["whole\n"] * 3
    assert len(list(Path().glob("writer *"))) == 1


def test_a_kill_in_mid_write_leaves_nothing_that_is_read(folder):
    assert python("-c", SLOW_WRITER, "kill", check=False).returncode == -signal.SIGKILL
    assert load_entry("entry", "again") == "again"
    assert not list(folder.glob("*.partial"))


def test_a_damaged_entry_is_written_again(folder):
    assert (load_entry("entry", "first"), load_entry("entry", "second")) == ("first", "first")
    (file,) = (path for path in folder.iterdir() if path.suffix != ".lock")
    file.write_text("fir")
    assert load_entry("entry", "third") == "third"


def test_a_full_cache_deletes_the_least_recently_used_entries(folder, monkeypatch):
    monkeypatch.setenv("BENCHMARL_CACHE_MB", "3.5e-3")
    folder.mkdir()
    (folder / "notes.txt").write_text("n" * 5000)
    for name in "abcade":
        load_entry(name, name * 1000)
        for path in folder.iterdir():  # Some file systems count in seconds.
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
    assert sorted(path.read_text()[:1] for path in folder.iterdir() if path.stat().st_size) == [
        *"aden"
    ]


def test_a_folder_that_cannot_be_made_is_named(folder):
    folder.touch()
    with pytest.raises(BackendUnavailable, match="set BENCHMARL_CACHE_DIR"):
        load_entry("entry", "content")


def test_the_key_depends_on_the_builder_and_any_builder_will_do_without_one(folder):
    def load(builder):
        return load_or_build(
            "entry", lambda path: path.write_text(f"{builder}"), Path.read_text, builder=builder
        )

    assert [load("a"), load(None), load("b"), load("a")] == ["a", "a", "b", "a"]


@pytest.mark.slow
def test_further_seeds_compile_nothing(monkeypatch):
    trained(compile="always")
    monkeypatch.setattr("benchmarl.compilation.cache._add", None)
    for seed in (1, 2):
        assert "eager" not in trained(compile="always", seed=seed).compile_report()
    assert any(cache_folder().iterdir())
