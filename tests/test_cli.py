"""The command line."""

import re

import matplotlib.image
import pytest

from optax_ada.__main__ import main


@pytest.mark.slow
def test_the_main_job(capsys):
    main(["--count", "40", "--steps", "200", "--output", "out.png"])
    printed = capsys.readouterr().out
    cascades, digits = printed.split("AMSGrad on the digit network")
    for table in cascades.split("AdaDelta on one neuron"):
        assert re.search(r"settled +1 .*periodic +2 .*periodic +4 .*chaotic", table, re.DOTALL)
    assert digits.count("Learns best near") == 2
    assert "drifting" in digits and "settled" in digits
    assert 1e-3 < float(digits.split("Suggested learning rate: ")[1].split(". ")[0]) < 0.045
    assert matplotlib.image.imread("out.png").std() > 0.05


@pytest.mark.slow
def test_a_range_in_which_nothing_learns_is_still_drawn(capsys):
    flags = "--optimizer adadelta --range 1e-19 1e-20 --count 8 --steps 64 --output a.png"
    main(flags.split())
    printed = capsys.readouterr().out
    assert "8 rates from 1e-20 to 1e-19, 64 steps" in printed and "No rate helped" in printed
    assert "AMSGrad" not in printed
    assert matplotlib.image.imread("a.png").shape[:2] == (900, 750)


@pytest.mark.slow
def test_the_papers_figures(capsys):
    main(["--paper", "--output", "paper.png"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    (doubled,) = (row for row in rows if float(row[0]) < 1.5e-3 < float(row[1]))
    assert doubled[2:4] == ["periodic", "2"]
    assert float(doubled[1]) == pytest.approx(1.82e-3, rel=0.003)
    # Each of the 16 upper panels, and of the 10 spectra below them, has ink well inside its frame.
    rows = matplotlib.image.imread("paper.png")[..., 0].reshape(6, 300, -1)[:, 80:220]
    for part, columns in ((rows[:4], 4), (rows[4:], 5)):
        panels = part.reshape(len(part), 140, columns, -1)
        assert (panels[..., 130:-35] < 0.7).any((1, 3)).all()


@pytest.mark.parametrize(
    "flags",
    ["--range 0 1", "--range 1 1", "--steps 5", "--output no/a.png", "--output a"],
)
def test_bad_flags_are_named_before_any_work(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
