"""What a run shows: rank 0's messages on the screen, every rank's in a file, and a progress bar."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path

_LOGGERS = ("paceline", "py.warnings")


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        # The streams are looked up each time, since the progress bar swaps them. A closed pipe or a lost
        # terminal is no reason to lose the run.
        with contextlib.suppress(OSError):
            text = f"{'Warning: ' if warning else ''}{record.getMessage().rstrip()}"
            print(text, file=sys.stderr if warning else sys.stdout, flush=True)


class LogFile(logging.Handler):
    """Holds its lines back until the run has a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []

    def open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        # On a full disk the lines wait; the next checkpoint or metric reports the cause.
        if self._path is not None:
            with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.writelines(self._lines)
                self._lines.clear()


@contextlib.contextmanager
def console(rank: int) -> Iterator[LogFile]:
    """Route Paceline's messages and Python's warnings for as long as a command runs."""
    log_file = LogFile()
    handlers: list[logging.Handler] = [log_file, _Screen(logging.INFO)] if rank == 0 else [log_file]
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    try:
        yield log_file
    finally:
        logging.captureWarnings(False)
        for logger, (old_handlers, level, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = old_handlers, propagate
            logger.setLevel(level)


@contextlib.contextmanager
def progress_bar(done: int, total: int, show: bool, unit: str = "step") -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. Only a terminal gets a bar."""
    if not (show and sys.stdout.isatty()):
        yield lambda: None
        return
    from rich import progress

    columns = (
        progress.TextColumn(unit),
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=None),
        progress.TimeElapsedColumn(),
        progress.TextColumn("ETA"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, refresh_per_second=2, speed_estimate_period=300, transient=True) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


def step_line(metrics: Mapping[str, float], total_steps: int) -> str:
    """One logged step, for people."""
    step = int(metrics["step"])
    parts = [f"step {step}/{total_steps}"]
    if "loss" in metrics:
        parts += [
            "loss {loss:.4g}  grad {grad_norm:.3g}  lr {lr:.2e}".format_map(metrics),
            "samples {samples:,}  epochs {epochs:.2f}  {samples_per_s:,.1f} samples/s".format_map(metrics),
            f"data wait {metrics['time/data_s_max'] / metrics['step_s']:.0%}",
        ]
        if "mfu" in metrics:
            parts.append(f"MFU {metrics['mfu']:.0%}")
        parts.append(f"ETA {timedelta(seconds=round((total_steps - step) * metrics['step_s']))}")
    for name in ("val/loss", "val/action_error", "eval/pc_success", "eval/avg_max_reward"):
        if name in metrics:
            parts.append(f"{name} {metrics[name]:.4g}")
    return "  ".join(parts)
