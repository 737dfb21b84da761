"""Stand in for bsuite's download of MNIST, which no test may attempt, and call its analysis."""

import gzip
import struct
import urllib.error
import warnings
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pandas
import pytest
from bsuite.logging import csv_load
from bsuite.utils import datasets

from benchmarl.environments.bsuite import common


@pytest.fixture(autouse=True)
def mnist(monkeypatch, tmp_path):
    """Let bsuite read 50 random digits as MNIST. The result is the mock of its download."""

    def write_file(url, path):
        generator = np.random.default_rng(0)
        if "images" in url:
            content = struct.pack(">IIII", 0, 50, 28, 28) + generator.bytes(50 * 28 * 28)
        else:
            content = struct.pack(">II", 0, 50) + bytes(generator.integers(10, size=50).tolist())
        Path(path).write_bytes(gzip.compress(content))

    download = mock.Mock(side_effect=write_file)
    monkeypatch.setattr(datasets, "urlretrieve", download)
    monkeypatch.setattr(datasets.load_mnist, "__defaults__", (str(tmp_path / "mnist"),))
    common._download_mnist.cache_clear()
    yield download
    common._download_mnist.cache_clear()


def go_offline(download):
    download.side_effect = urllib.error.URLError("no network")


def score_with_bsuite(folder):
    """Return the package's own scores of the logs in a folder, by experiment and by capability."""
    # Deep Sea's analysis calls a method that pandas 2 has replaced with `concat`.
    append = mock.patch.object(
        pandas.Series, "append", lambda self, other: pandas.concat([self, other]), create=True
    )
    # The import changes Matplotlib's style, and the analysis uses deprecated parts of pandas.
    with matplotlib.rc_context(), append, warnings.catch_warnings(action="ignore"):
        from bsuite.experiments import summary_analysis

        scores = summary_analysis.bsuite_score(csv_load.load_bsuite(str(folder))[0])
        by_tag = summary_analysis.ave_score_by_tag(scores, None)
    return (
        dict(zip(scores.bsuite_env, scores.score, strict=True)),
        dict(zip(by_tag.tag, by_tag.score, strict=True)),
    )
