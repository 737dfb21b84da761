"""The learning curve shows each point where its axes say."""

import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarl.monitoring.plots import Axis, draw_curve

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


def find_pixels(color):
    """Return the rows and columns of the pixels of this color, above the legend."""
    return np.nonzero((np.asarray(Image.open("curve.png"))[:450] == color).all(-1))


@pytest.mark.parametrize(
    "values", [[], [0], [-5.5], [-12, 53], [1000, 1000.01], [1e-12, 3e-12], [-3e38, 3e38]]
)
def test_an_axis_shows_all_values_and_its_labels_are_true(values):
    axis = Axis.around(values)
    assert all(axis.low < value < axis.high for value in values)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8
    for value, label in axis.ticks.items():
        assert axis.low <= value <= axis.high
        assert float(label.replace(",", "")) == pytest.approx(value, rel=1e-9, abs=0)


def test_later_frames_are_to_the_right_and_higher_returns_above():
    curves = {"a": [(100, -1.0)], "b": [(900, 4.0)]}
    draw_curve({"collection": {}, "evaluation": curves}, "title", Path("curve.png"))
    (rows_a, columns_a), (rows_b, columns_b) = find_pixels(BLUE), find_pixels(ORANGE)
    assert rows_b.max() < 70 < 400 < rows_a.min()
    assert columns_a.max() < 150 < 800 < columns_b.min()


@pytest.mark.parametrize("middle", [0.5, math.nan, math.inf])
def test_a_return_that_is_not_finite_leaves_a_gap(middle):
    curves = {"a": [(0, 0.0), (1, middle), (2, 1.0)]}
    draw_curve({"evaluation": curves}, "title", Path("curve.png"))
    assert (450 in find_pixels(BLUE)[1]) == math.isfinite(middle)


def test_a_curve_without_points_is_drawn():
    draw_curve({"collection": {}, "evaluation": {}}, "$title\né", Path("curve.png"))
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")
