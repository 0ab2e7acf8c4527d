"""The `rl-torch` command. Each command imports torch only when it runs, so `--help` is quick."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import cyclopts

import rl_torch
from rl_torch.cli import figures, runs, sweeps
from rl_torch.core.errors import DivergenceError, EnvError, RunWarning
from rl_torch.experiments.sweeps.parallel import skip_gc_at_exit

USAGE_ERROR, INTERRUPTED = 2, 128 + signal.SIGINT
EXIT_STATUSES: dict[type, int] = {DivergenceError: 3, EnvError: 4}

app = cyclopts.App(
    name="rl-torch",
    help="Learn value functions online: Monte Carlo, n-step TD and TD(λ) on Gymnasium.",
    version=rl_torch.__version__,
    result_action="return_value",
)
for command in (runs.train, runs.resume, runs.evaluate, sweeps.sweep, sweeps.report, figures.figure):
    app.command(command)


def _format_error(error: BaseException) -> str:
    """The message, with the file and line if the error was raised in the user's code."""
    libraries = (str(Path(rl_torch.__file__).parent), sys.base_prefix, sys.prefix, "<")
    stack = traceback.extract_tb((error.__cause__ or error).__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(libraries)]
    is_user_facing = isinstance(error, ValueError | OSError | DivergenceError)
    message = str(error) if is_user_facing else f"{type(error).__name__}: {error}"
    return message + (f" (raised at {frames[-1].filename}, line {frames[-1].lineno})" if frames else "")


def main(arguments: Sequence[str] | None = None) -> None:
    skip_gc_at_exit()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # not every terminal has λ
    try:
        with warnings.catch_warnings(action="ignore", category=RunWarning):  # the final summary repeats them
            app(arguments)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if os.environ.get("RL_TORCH_TRACEBACK"):
            raise
        print(f"Error: {_format_error(error)}", file=sys.stderr)
        sys.exit(EXIT_STATUSES.get(type(error), USAGE_ERROR))
