"""A service, and requests to its address."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json as jsonlib
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ._errors import GpumartError
from ._jobs import Job, failure_of, look_up
from ._loop import BlockingMethod

MAX_ANSWER_BYTES = 1 << 30
MAX_OPEN_REQUESTS = 1024


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Each open request has a thread and a socket. They may take half of the process's files."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = MAX_OPEN_REQUESTS if files == resource.RLIM_INFINITY else files // 2
    return ThreadPoolExecutor(min(most, MAX_OPEN_REQUESTS), "gpumart-request")


os.register_at_fork(after_in_child=_threads.cache_clear)


@dataclass(frozen=True)
class Response:
    """A service's whole answer."""

    status: int
    content: bytes = field(repr=False)

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return jsonlib.loads(self.content)


class Service(Job):
    """A service. Any HTTP client can use its `url`, with `api_key` as a bearer token."""

    def __init__(self, job: Any) -> None:
        super().__init__(job["job"], job["name"])
        key_file = job["service"]["api_key_file"]
        self.url: str = job["service"]["url"] or ""
        self.api_key: str = Path(key_file).read_text() if key_file else ""

    @property
    def base_url(self) -> str:
        """The address to give to OpenAI's clients."""
        return f"{self.url}/v1"

    @BlockingMethod
    async def request(
        self, path: str = "/", json: object = None, *, method: str | None = None
    ) -> Response:
        """Posts `json`, or with none, gets the path. It waits for a replica to be ready."""
        # Unlike urllib, this follows no redirect, by which a host could reach local addresses.
        from http.client import HTTPConnection, HTTPException

        body = None if json is None else jsonlib.dumps(json).encode()
        headers = {
            "Authorization": f"Bearer {self.api_key}",
            "Content-Type": "application/json",
        }
        connection = HTTPConnection(urlsplit(self.url).netloc)

        def ask() -> Response:
            connection.request(
                method or ("POST" if body else "GET"), path, body, headers
            )
            answer = connection.getresponse()
            content = answer.read(MAX_ANSWER_BYTES)
            if answer.length or answer.read(1):
                raise HTTPException("its answer is cut short, or is over 1 GiB")
            return Response(answer.status, content)

        try:
            return await asyncio.get_running_loop().run_in_executor(_threads(), ask)
        except (OSError, HTTPException) as why:
            # This also starts the engine again, if that has died.
            job = await look_up(self.id)
            if job["ended_at"] is not None:
                raise await failure_of(job) from None
            raise GpumartError(
                f"the request to {self.name} has failed: {why!r}"
            ) from None
        finally:
            # Closing alone would not wake the thread of a request that is cancelled.
            with contextlib.suppress(AttributeError, OSError):
                connection.sock.shutdown(socket.SHUT_RDWR)
            connection.close()
