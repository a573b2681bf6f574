"""The keyword arguments that describe a job. Each is the flag of the same name."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TypedDict

from ._errors import InvalidSpec

Money = Decimal | float | str
"""USDC."""
Time = timedelta | float | str
"""Seconds, or a text such as `"90m"`."""
AnyPath = str | os.PathLike[str]

FLAGS = {"time": "for", "labels": "label", "volumes": "volume", "uploads": "upload"}


class Hardware(TypedDict, total=False):
    gpu: str | None
    slice: str | None
    vram: str | None
    model: AnyPath
    context: int | str
    quantization: str
    country: str | Sequence[str]
    region: str
    spot: bool
    per: str
    max_price: Money
    evidence: str
    trust: Sequence[str]


class Container(Hardware, total=False):
    where: str
    image: str
    env: Mapping[str, object]
    secrets: Sequence[str] | Mapping[str, str]
    env_file: AnyPath
    secret_file: AnyPath
    registry_user: str
    workdir: AnyPath
    uploads: Sequence[AnyPath]
    include: Sequence[AnyPath]
    no_ignore: bool
    data: Sequence[str]
    volumes: Sequence[str]
    internet: bool
    memory: str
    disk: str
    verify: bool | str
    no_image_check: bool
    labels: Mapping[str, str]


class Rental(Container, total=False):
    budget: Money
    time: Time
    wait: Time
    bid: Money
    entrypoint: str
    cwd: str
    nodes: int
    grace: Time
    offline: bool
    no_upload: bool
    no_keeper: bool
    notify: str


class BoxOptions(Rental, total=False):
    idle: Time
    start: datetime | Time
    resume: str


class RunOptions(BoxOptions, total=False):
    out: AnyPath
    outputs: Sequence[str]
    stdin: AnyPath
    each: Mapping[str, Iterable[object]]
    parallel: int
    retries: int
    no_restart: bool
    checkpoint: str
    checkpoint_to: str
    checkpoint_every: Time
    patience: Time


class ServeOptions(Rental, total=False):
    port: int
    listen: str | int
    no_api_key: bool
    update: bool
    replicas: int | tuple[int, int]
    concurrency: int
    target_concurrency: float
    target_rate: float
    up_delay: Time
    down_delay: Time
    max_hourly: Money
    on_demand: int
    probe: str
    start_timeout: Time
    patience: Time


def word(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    if isinstance(value, datetime):
        return str(int(value.timestamp()))
    if isinstance(value, float | Decimal):
        # A sum such as 0.1 + 0.2 has digits that USDC has not.
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _axis(name: str, values: object) -> str:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return f"{name}={values}"
    # In a JSON array, no value is trimmed or taken for a range.
    return f"{name}={json.dumps([str(it) for it in values])}"


def _pairs(keyword: str, values: Mapping[str, object]) -> Iterable[tuple[str, object]]:
    for name, value in values.items():
        if value is None:
            raise InvalidSpec(
                f"`{keyword}` has None for {name}: give it a value, or leave it out"
            )
    return values.items()


def flags(options: Mapping[str, object]) -> list[str]:
    """With `=` between a flag and its value, no value can pass for a flag."""
    made = []
    for name, value in options.items():
        flag = "--" + FLAGS.get(name, name).replace("_", "-")
        if value is None or isinstance(value, bool):
            made += [flag] if value else []
        elif name == "replicas" and isinstance(value, tuple | list):
            made.append(f"{flag}={'..'.join(map(word, value))}")
        elif isinstance(value, Mapping):
            pair = _axis if name == "each" else "{}={}".format
            made += [f"{flag}={pair(*it)}" for it in _pairs(name, value)]
        elif isinstance(value, list | tuple | set):
            made += [f"{flag}={word(it)}" for it in value]
        else:
            made.append(f"{flag}={word(value)}")
    return made


def secret_values(secrets: object) -> dict[str, str]:
    """Secrets go to the executable in its environment, where other users cannot see them."""
    if isinstance(secrets, Mapping):
        return {str(name): str(value) for name, value in _pairs("secrets", secrets)}
    names = [secrets] if isinstance(secrets, str) else secrets or []
    if not isinstance(names, Iterable):
        raise InvalidSpec("`secrets` is a list of names, or a dict")
    for name in names:
        if name not in os.environ:
            shown = str(name).partition("=")[0]
            raise InvalidSpec(f"the secret {shown} is no variable of this process")
    return {name: os.environ[name] for name in names}


def command_words(command: str | Sequence[object] | None) -> list[str]:
    """A text is a line for the container's `sh`."""
    if isinstance(command, str):
        return ["--", "sh", "-c", command]
    return ["--", *map(str, command)] if command else []
