"""The vector machine's code for other processors is right, as far as this one can tell."""

import platform
import subprocess
from pathlib import Path

import pytest

from benchmarl.compilation.lanes import library

LANES = Path(library.__file__).parent


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_amx_products_are_exact_on_a_model_of_the_instructions():
    source = Path(__file__).with_name("tile_model.cpp")
    flags = "-std=c++20", "-w", "-Wno-psabi", "-fsanitize=address", f"-I{LANES}"
    run("g++", *flags, source, "-o", "model")
    run("env", "ASAN_OPTIONS=detect_leaks=0", "./model")


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The compiler targets x86-64.")
@pytest.mark.parametrize("processor", ["x86-64", "haswell", "skylake-avx512", "sapphirerapids"])
def test_the_machine_compiles_for(processor):
    flags = [flag.replace("native", processor) for flag in library.FLAGS]
    run("g++", *flags, LANES / "machine.cpp", "-o", "machine.so")
