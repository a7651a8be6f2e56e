"""Giving whole files to a script that is started again while `run` goes on, as torchrun does.

Each script or rank leaves a request before its first line, and waits until that is removed
(`_file_tracker.py`). Only the command of one that has failed is a restart: files must not be taken
away from a script's helpers, or from the next step of a shell script.
"""

from __future__ import annotations

import contextlib
import json
import os

from torchbucket._util.progress import warn
from torchbucket.job._file_tracker import LAUNCH_VARIABLE, REFUSED, STARTING
from torchbucket.job._output import Output


class Restarts:
    def __init__(self, output: Output) -> None:
        self._output, self._notes = output, output.notes
        self._commands: dict[int, str] = {}  # by process id

    def variables(self) -> dict[str, str]:
        return {LAUNCH_VARIABLE: json.dumps([self._notes.folder, os.getpid(), None])}

    def answer(self) -> None:
        for name in self._notes.names(STARTING):
            pid, _, command = name.partition("-")
            may_go_on = self._make_ready(command)
            self._commands[int(pid)] = command
            path = f"{self._notes.folder}/{name}"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path) if may_go_on else os.rename(path, path + REFUSED)

    def _make_ready(self, command: str) -> bool:
        self._notes.notice_ends()
        if command in map(self._commands.get, list(self._notes.failed)):
            try:
                self._output.restore_for_restart()
            except (OSError, ValueError) as error:
                warn(f"the script cannot start again, since it would not get whole files: {error}")
                return False
        return True
