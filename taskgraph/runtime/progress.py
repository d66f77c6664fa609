"""A progress bar with the remaining time, or plain lines where the output is piped."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

LINE_SECONDS = 5  # minimum interval between plain lines
REFRESH_SECONDS = 0.1  # minimum interval between redraws of the bar
WARMUP_SECONDS = 1  # excluded from the rate, because they cover startup or the loading of saved work


class _ProgressDisplay:
    """Accumulates progress, and estimates the remaining time from the rate since the warmup."""

    def __init__(self, console: Console) -> None:
        self.console = console
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        # No refresh thread: worker processes are forked while the bar is shown.
        self.bar = Progress(
            *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
        )
        self.task_id = self.bar.add_task("", total=1, visible=False)
        self.completed = 0.0
        self.last_display_time = time.monotonic()
        self.start_time = 0.0
        self.warmup_end_time = 0.0
        self.warmup_completed = 0.0

    def advance(self, fraction: float) -> None:
        """Add `fraction` of the work, and update the display if it is due."""
        now = time.monotonic()
        self.completed = min(self.completed + fraction, 1)
        self.start_time = self.start_time or now
        elapsed = now - self.start_time
        if elapsed <= WARMUP_SECONDS:
            self.warmup_end_time = now
            self.warmup_completed = self.completed
        interval = REFRESH_SECONDS if self.console.is_terminal else max(LINE_SECONDS, elapsed / 10)
        if now - self.last_display_time >= interval:
            self.last_display_time = now
            self._display(now)

    def _display(self, now: float) -> None:
        description = ""
        if self.completed > self.warmup_completed:
            seconds = (now - self.warmup_end_time) * (1 - self.completed) / (self.completed - self.warmup_completed)
            description = f"about {_format_duration(seconds)} left"
        self.bar.update(self.task_id, completed=self.completed, description=description, visible=True, refresh=True)
        if description and not self.console.is_terminal:
            self.console.print(f"{self.completed:4.0%} done, {description}")


@contextmanager
def show_progress(console: Console) -> Iterator[Callable[[float], None]]:
    """Show progress on `console`, and yield a callback that takes each further fraction of the work."""
    display = _ProgressDisplay(console)
    with display.bar:
        yield display.advance


def scale_progress(progress: Callable[[float], None], step_fraction: float) -> Callable[[float], None]:
    """Return the callback for a step that is `step_fraction` of the work that `progress` measures."""
    return lambda fraction: progress(fraction * step_fraction)


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
