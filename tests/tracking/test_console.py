import logging
import sys

import pytest

from paceline.tracking.console import console, step_line

METRICS = {
    "step": 100_000,
    "loss": 0.01234,
    "grad_norm": 1.23,
    "lr": 1e-5,
    "samples": 800_000,
    "epochs": 12.5,
    "samples_per_s": 1234.5,
    "step_s": 0.1,
    "time/data_s_max": 0.0,
}


@pytest.fixture
def show(monkeypatch, capsys):
    """The lines that a message takes on a terminal of that width, or in a pipe."""

    def lines(message, columns=None):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: columns is not None)
        monkeypatch.setenv("COLUMNS", str(columns or 40))
        with console(rank=0):
            logging.getLogger("paceline.test").info(message())
        return capsys.readouterr().out.splitlines()

    return lines


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("wait", [0.0, 0.03])
def test_a_step_takes_one_line_and_shows_a_wait_for_data(show, columns, wait):
    (line,) = show(lambda: step_line(METRICS | {"time/data_s_max": wait}, 200_000), columns)
    assert len(line) <= columns and "loss 0.01234" in line and "samples/s" in line
    assert "data wait 30%" in line or not wait


def test_a_pipe_gets_every_figure_and_scores_get_their_own_line(show):
    step, scores = show(lambda: step_line(METRICS | {"val/loss": 0.5}, 200_000))
    assert step.endswith("samples 800,000  epochs 12.50  1,234.5 samples/s  data wait 0%  ETA 2:46:40")
    assert scores == "step 100000/200000  val/loss 0.5"


def test_a_terminal_breaks_no_word_path_or_command(show):
    path, flag = (
        "outputs/" + "long-name/" * 5,
        '  --rename_map=\'{"observation.image": "observation.images.top"}\'',
    )
    text = f"optimizer  adamw, lr 0.001, weight_decay 0.0001, eps 1e-08\nSaved {path}\n{flag}"
    assert show(lambda: text, 40) == [
        "optimizer  adamw, lr 0.001, weight_decay",
        "           0.0001, eps 1e-08",
        f"Saved {path}",
        flag,
    ]
    assert show(lambda: text) == text.splitlines()
