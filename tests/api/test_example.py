"""The examples."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_volumes.py"


def test_both_models_learn_alike(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "10", "--size", "8"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    _, *curves, times = (line.split() for line in capsys.readouterr().out.splitlines())
    stock, ours = ([float(row[column]) for row in curves] for column in (1, 2))
    assert ours == pytest.approx(stock, abs=2e-3)
    assert ours[-1] < 0.7 * ours[0]
    assert times[0] == "ms"


def test_a_streamed_clip_is_the_whole_clip(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stream_video.py", "--frames", "5"])
    runpy.run_path(str(EXAMPLE.with_name("stream_video.py")), run_name="__main__")
    words = capsys.readouterr().out.split()
    assert words[0] == "3"
    assert float(words[-1]) < 1e-2
