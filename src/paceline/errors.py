"""The errors that a command reports in a few lines, without a traceback."""


class PacelineError(Exception):
    """A failure whose message names the cause and the remedy. An empty message prints nothing."""

    exit_code = 1


class UserError(PacelineError):
    """A mistake in the flags, the data or a checkpoint."""

    exit_code = 2


class Interrupted(PacelineError):
    """A signal ended the run before its last step. The exit code is the shell's for that signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class RankFailed(PacelineError):
    """Another process of the job failed. It has reported the cause itself, unless there is a message."""

    def __init__(self, exit_code: int, message: str = "") -> None:
        super().__init__(message)
        self.exit_code = exit_code
