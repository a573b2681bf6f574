"""Rents GPUs on a gpumart market: for jobs, boxes, services, and Python functions.

Every call blocks, and has an async form: `gpumart.run(...)` and `await gpumart.run.aio(...)`.
The `gpumart` executable does the work, with the home and the network that `GPUMART_HOME` and
`GPUMART_NETWORK` name.
"""

import importlib
from typing import TYPE_CHECKING

from ._errors import (
    ArgumentError,
    BadResult,
    CommandFailed,
    EmptyWallet,
    GpumartError,
    ImageError,
    InvalidSpec,
    JobFailed,
    LeaseLost,
    NoMatch,
    NoNetwork,
    NotFound,
    NotRented,
    RemoteError,
)

# These need asyncio, which takes longer to import than Python does to start. So each is imported
# when it is first named, and a host's executor never imports them.
_LAZY = {
    "._boxes": ["Box", "ExecResult"],
    "._functions": ["Function", "function"],
    "._jobs": ["Job", "Status", "Task"],
    "._market": ["Fit", "Offer", "Size", "offers", "size"],
    "._services": ["Response", "Service"],
    "._starting": ["job", "jobs", "rent", "run", "serve"],
}

if TYPE_CHECKING:
    from ._boxes import Box, ExecResult
    from ._functions import Function, function
    from ._jobs import Job, Status, Task
    from ._market import Fit, Offer, Size, offers, size
    from ._services import Response, Service
    from ._starting import job, jobs, rent, run, serve
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ArgumentError",
    "BadResult",
    "Box",
    "CommandFailed",
    "EmptyWallet",
    "ExecResult",
    "Fit",
    "Function",
    "GpumartError",
    "ImageError",
    "InvalidSpec",
    "Job",
    "JobFailed",
    "LeaseLost",
    "NoMatch",
    "NoNetwork",
    "NotFound",
    "NotRented",
    "Offer",
    "RemoteError",
    "Response",
    "Service",
    "Size",
    "Status",
    "Task",
    "function",
    "job",
    "jobs",
    "offers",
    "rent",
    "run",
    "serve",
    "size",
]
