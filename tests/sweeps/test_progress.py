"""What the progress bar says."""

import io
import sys
import types

import pytest

from optax_ada import sweeps
from optax_ada.sweeps import _progress
from tests.sweeps.support import logistic


def last_line(text):
    return text.strip().split("\r")[-1]


@pytest.mark.parametrize("parts", [False, True])
def test_the_estimate_leaves_out_resumed_work_and_compiling(parts, monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(_progress, "time", clock)
    now = 0
    with _progress.progress_bar(100, "runs", True) as progress:
        report, start = progress, 0
        if parts:
            progress.part(0, 0.2)(1.0)
            report, start = progress.part(0.2, 1), 0.2
        # After 30 s of compiling, a run takes a second.
        for second, share in [(0, 0.45), (29, 0.45), (31, 0.46), (32, 0.46), (33.001, 0.48)]:
            now = second
            report((share - start) / (1 - start))
    assert last_line(capsys.readouterr().err).endswith("<00:52, resumed at 45%]")


def test_a_sweep_says_that_it_resumed_only_when_it_did(capsys):
    for ending in ("<00:00]", "<00:00, resumed at 100%]"):
        sweeps.sweep(logistic(), {"r": [3.0, 3.5]}, steps=5, resume_dir="saved")
        assert last_line(capsys.readouterr().err).endswith(ending)


@pytest.mark.parametrize("folder", [None, "here"])
def test_an_interrupt_says_whether_the_work_is_saved(folder, capsys):
    with pytest.raises(KeyboardInterrupt) as caught, _progress.progress_bar(9, "", True, folder):
        raise KeyboardInterrupt
    assert ("saved in here" in "".join(getattr(caught.value, "__notes__", []))) == bool(folder)
    assert ("saved" in capsys.readouterr().err) == bool(folder)


def test_in_jupyter_the_bar_stays_off_the_error_stream(monkeypatch, capsys):
    jupyter = types.SimpleNamespace(OutStream=io.StringIO)
    monkeypatch.setitem(sys.modules, "ipykernel.iostream", jupyter)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with _progress.progress_bar(9, "runs", True) as report:
        report(1.0)
    assert "9/9 runs" in capsys.readouterr().out and not sys.stderr.getvalue()
