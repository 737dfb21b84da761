"""The C++ library is built once for each compiler, and a broken one is not cached."""

import platform
from pathlib import Path

import pytest

from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.compilation.lanes import library as lanes

SMALL_MACHINE = """
extern "C" {
#ifdef BROKEN
int missing();
int run() { return missing(); }
#else
int run() { return 0; }
#endif
int run_routine() { return 0; }
int has_bfloat16() { return 0; }
int width() { return WIDTH; }
const char* operations() { return ""; }
}
"""


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Load a small library as a new process would, with the given compiler."""
    Path("machine.cpp").write_text(SMALL_MACHINE)
    monkeypatch.setattr(lanes, "_SOURCE", tmp_path / "machine.cpp")
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "cache"))

    def load(compiler):
        monkeypatch.setenv("CXX", compiler)
        lanes._library_in.cache_clear()
        return lanes.library().width

    return load


def entries():
    return [path for path in Path("cache").iterdir() if path.suffix != ".lock"]


def test_each_compiler_and_c_library_gets_its_own_code(load, monkeypatch):
    Path("cxx").write_text(
        '#!/bin/sh\n[ $1 = --version ] && exec cat v\nexec g++ -DWIDTH=$(cat v) "$@"'
    )
    Path("cxx").chmod(0o755)
    for version in (1, 2, 1):
        Path("v").write_text(str(version))
        assert load("./cxx") == version
    assert [load(f"g++ -DWIDTH={width}") for width in (3, 4, 3)] == [3, 4, 3]
    assert len(entries()) == 4
    assert load("no-such-compiler") == 3  # The one that was used last.
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.17"))
    with pytest.raises(BackendUnavailable, match=r"no C\+\+ compiler"):
        load("no-such-compiler")


def test_a_library_that_does_not_load_is_not_kept(load):
    with pytest.raises(BackendUnavailable, match=r"does not load .*missing"):
        load("g++ -DWIDTH=1 -DBROKEN")
    assert not entries()


def test_an_entry_that_no_longer_loads_is_made_again(load):
    load_or_build("entry", lambda path: path.write_text("no number"), Path.read_text)
    assert (
        load_or_build("entry", lambda path: path.write_text("7"), lambda p: int(p.read_text())) == 7
    )
    assert len(entries()) == 1
