"""Ties jobs to this process, and tells its user of those that outlive it."""

import atexit
import contextlib
import fcntl
import json
import os
import subprocess
import tempfile
from typing import Any

from . import _command


class _Owner:
    def __init__(self) -> None:
        self.lock: tuple[int, str] | None = None
        self.has_looked = False
        self.detached: set[str] = set()
        self.tied: set[str] = set()

    def tie(self) -> str:
        """The file that is locked while this process lives. The engine watches it."""
        if not self.lock:
            self.lock = tempfile.mkstemp(prefix="gpumart-owner-")
            fcntl.flock(self.lock[0], fcntl.LOCK_EX)
            # Reading this keeps the file from being cleared away as unused.
            os.write(self.lock[0], str(os.getpid()).encode())
        return self.lock[1]

    async def mention_open_jobs(self) -> None:
        """Before this process first spends, names what earlier ones have left running."""
        if not self.has_looked:
            jobs = await _command.call("jobs")
            was_first, self.has_looked = not self.has_looked, True
            for job in filter(_is_open, jobs if was_first else []):
                _command.say(f"{_describe(job)} is still open, from earlier")

    def leave(self) -> None:
        # No thread can start while Python exits, so this does without the event loop.
        if self.detached or self.tied:
            asked = [_command.executable(), "jobs", "--json"]
            listed = subprocess.run(asked, capture_output=True, check=False).stdout
            for job in filter(_is_open, json.loads(listed or "[]")):
                if job["job"] in self.detached:
                    _command.say(f"{_describe(job)} goes on; `gpumart down` ends it")
                elif job["job"] in self.tied:
                    why = "give it a name, or detach=True, to keep it"
                    _command.say(f"{_describe(job)} ends with this process; {why}")
        if self.lock:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.lock[1])

    def disown(self) -> None:
        """A forked child, such as a data loader's, must neither keep the jobs nor end them."""
        if self.lock:
            os.close(self.lock[0])
        self.lock, self.detached, self.tied = None, set(), set()


def _is_open(job: Any) -> bool:
    return job["state"] in ("queued", "running", "recovering")


def _describe(job: Any) -> str:
    return f"{job['name'] or job['job']} ({job['estimate']} of {job['budget']} USDC)"


owner = _Owner()
atexit.register(owner.leave)
os.register_at_fork(after_in_child=owner.disown)
