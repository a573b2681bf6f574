"""A container that stays up, to run commands in."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from . import _command
from ._errors import CommandFailed
from ._jobs import Job
from ._loop import BlockingMethod
from ._market import record
from ._options import AnyPath, command_words, flags

SHOWN_CHARACTERS = 2000
# `gpumart exec` exits with this, as a shell does, if the program cannot be started.
NOT_FOUND_EXIT_CODE = 127


@dataclass(frozen=True)
class ExecResult:
    """How a command in a box has ended."""

    exit_code: int
    stdout: str
    stderr: str


def _local(path: AnyPath) -> str:
    """With a slash before any colon, it cannot be taken for a lease's path."""
    return os.path.join(".", path)


class Box(Job):
    """A box. It is paid for until it is cancelled, and nothing is saved from it unasked."""

    @BlockingMethod
    async def exec(
        self,
        command: str | Sequence[object],
        *,
        env: Mapping[str, object] | None = None,
        stdin: str | bytes = b"",
        check: bool = True,
    ) -> ExecResult:
        """Runs a shell's line, or a program with its arguments, in `/work`.

        It raises `CommandFailed` unless that exits with 0 or `check` is false.
        """
        words = ["exec", *flags({"env": env}), self.id, *command_words(command)]
        sent = stdin.encode() if isinstance(stdin, str) else stdin
        try:
            ended = record(ExecResult, await _command.call(*words, stdin=sent))
        except _command.NoOutput as why:
            if why.exit_code != NOT_FOUND_EXIT_CODE:
                raise
            ended = ExecResult(NOT_FOUND_EXIT_CODE, "", why.stderr)
        if check and ended.exit_code != 0:
            said = (ended.stderr or ended.stdout)[-SHOWN_CHARACTERS:]
            error = CommandFailed(
                f"the command exited with {ended.exit_code}\n{said}".strip()
            )
            vars(error).update(vars(ended))
            raise error
        return ended

    @BlockingMethod
    async def upload(self, path: AnyPath, to: str = "") -> None:
        """Copies a file or a folder to `/work`, or to a path in it, as `cp -r` would."""
        await _command.call("cp", _local(path), f"{self.id}:{to}")

    @BlockingMethod
    async def download(self, path: str, to: AnyPath = ".") -> None:
        """Copies a file or a folder of `/work` to this machine, as `cp -r` would."""
        await _command.call("cp", f"{self.id}:{path}", _local(to))
