"""The helpers that word errors, warnings and numbers."""

import warnings

import pytest

from benchmarl import formatting
from benchmarl.errors import install_command, one_line_warnings, suggest_nearest


def test_numbers_are_formatted_for_reading():
    durations = [formatting.format_duration(seconds) for seconds in (119, 120, 7140, 7200)]
    assert durations == ["119 s", "2 min", "119 min", "2.0 h"]
    assert [formatting.format_count(n, "run") for n in (1, 1200)] == ["1 run", "1,200 runs"]
    assert formatting.format_returns({"a": 1.234}) == "1.23"
    assert formatting.format_returns({"a": 1, "b": -2}) == "a 1.00, b -2.00"
    assert formatting.format_table([["a", "bb"], ["ccc", "d"]]) == "a    bb\nccc  d"


@pytest.mark.parametrize(
    ("typed", "suggestion"),
    [
        ("BALANCE", "Did you mean vmas/balance?"),
        ("mapo", "Did you mean Mappo?"),
        ("zzz", "Choose from: Mappo, vmas/balance."),
    ],
)
def test_the_nearest_name_is_suggested(typed, suggestion):
    assert suggest_nearest(typed, ["vmas/balance", "Mappo"]) == suggestion


def test_the_install_command_names_only_the_missing_packages():
    assert install_command("json") is None
    assert install_command({"json": "present", "no_such_module": "absent"}) == "pip install absent"


def test_warnings_take_one_line_only_within_the_block():
    original = warnings.formatwarning
    with one_line_warnings():
        assert warnings.formatwarning("Careful.", UserWarning, "a.py", 1) == "Warning: Careful.\n"
    assert warnings.formatwarning is original
