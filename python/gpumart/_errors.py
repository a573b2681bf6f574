"""What can go wrong."""

import builtins
import functools


class GpumartError(Exception):
    """The base of all of gpumart's errors."""


class InvalidSpec(GpumartError, ValueError):
    """The job cannot run as it is specified. Nothing was paid."""


class NoNetwork(GpumartError):
    """No network file is named."""


class NotFound(GpumartError, LookupError):
    """No job has that name or id."""


class NoMatch(GpumartError):
    """No offer matches."""


class NotRented(GpumartError):
    """Offers match, but none could be rented, within the budget or from its provider."""


class EmptyWallet(GpumartError):
    """The wallet has no USDC."""


class LeaseLost(GpumartError):
    """A provider stopped answering."""


class JobFailed(GpumartError):
    """A job has failed, or was cancelled."""

    job: str = ""
    exit_code: int | None = None


class CommandFailed(GpumartError):
    """A command in a box has exited with a code other than 0."""

    exit_code: int = 1
    stdout: str = ""
    stderr: str = ""


class ImageError(GpumartError):
    """A function's image cannot be pulled, lacks this Python, or cannot install its packages."""


class ArgumentError(GpumartError, TypeError):
    """A function or one of its arguments cannot be sent."""


class BadResult(GpumartError):
    """A function's result is not data, or what its host sent is malformed."""


class RemoteError(GpumartError):
    """A function has raised an exception on its host, or its process has died there.

    It is also an instance of that exception's built-in class, if that is a common one.
    """

    type_name: str = ""
    remote_traceback: str = ""

    def __str__(self) -> str:
        # As a KeyError, it would show its message in quotes.
        return Exception.__str__(self)

    def __reduce__(self) -> tuple[object, ...]:
        # A class with a built-in base is made at run time, so pickle cannot find it by its name.
        bases = type(self).__bases__
        base = bases[1].__name__ if len(bases) > 1 else None
        return remote_error, (base, *self.args), vars(self)


@functools.cache
def _remote_class(base: str) -> type[RemoteError]:
    bases = (RemoteError, getattr(builtins, base))
    return type("RemoteError", bases, {"__module__": "gpumart"})


def remote_error(base: str | None, *args: object) -> RemoteError:
    """Makes one that is also of the built-in class `base`."""
    return (_remote_class(base) if base else RemoteError)(*args)


BY_KIND: dict[str, type[GpumartError]] = {
    "invalid_spec": InvalidSpec,
    "no_network": NoNetwork,
    "not_found": NotFound,
    "no_match": NoMatch,
    "not_rented": NotRented,
    "empty_wallet": EmptyWallet,
    "lease_lost": LeaseLost,
}
