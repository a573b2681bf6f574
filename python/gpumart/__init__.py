"""Rents GPUs on a gpumart market: for jobs, boxes, services, and Python functions.

Every call blocks, and has an async form: `gpumart.run(...)` and `await gpumart.run.aio(...)`.
The `gpumart` executable does the work, with the home and the network that `GPUMART_HOME` and
`GPUMART_NETWORK` name.
"""

from ._boxes import Box, ExecResult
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
from ._functions import Function, function
from ._jobs import Job, Status, Task
from ._market import Fit, Offer, Size, offers, size
from ._services import Response, Service
from ._starting import job, jobs, rent, run, serve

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
