"""Looks at the market, and spends nothing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeVar

from . import _command
from ._loop import Blocking
from ._options import AnyPath, Hardware, flags, word

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from typing_extensions import Unpack

Record = TypeVar("Record", bound="DataclassInstance")


def record(kind: type[Record], fields: Any, **own: object) -> Record:
    """Makes a dataclass of the JSON fields that it has, unless `own` has them."""

    def read(field: dataclasses.Field[Any]) -> object:
        value = own.get(field.name, fields.get(field.name))
        is_money = str(field.type).startswith("Decimal") and isinstance(value, str)
        return Decimal(str(value)) if is_money else value

    return kind(*map(read, dataclasses.fields(kind)))


@dataclass(frozen=True)
class Offer:
    """Cards or slices of one kind that one host has free."""

    gpu: str
    slice: str | None
    vram_mib: int
    available: int
    price_per_hour: Decimal
    min_charge: Decimal
    country: str | None
    evidence: str
    reliability: float | None
    internet: bool
    provider: str


@dataclass(frozen=True)
class Fit:
    """Hardware that a model fits. It has a price if it is on offer."""

    gpu: str
    slice: str | None
    count: int
    vram_mib: int
    price_per_hour: Decimal | None


@dataclass(frozen=True)
class Size:
    """The GPU memory that a model needs."""

    weights_bytes: int
    kv_bytes_per_token: int
    vram_bytes: int
    fits: list[Fit] = dataclasses.field(repr=False)


@Blocking
async def offers(
    query: str = "", *, limit: int = 100, **hardware: Unpack[Hardware]
) -> list[Offer]:
    """Lists what can be rented now, best first. `query` is like `"vram>=40GB price<2"`."""
    found = await _command.call(
        "offers", *flags({**hardware, "limit": limit}), "--", query
    )
    return [record(Offer, it) for it in found]


@Blocking
async def size(
    model: AnyPath,
    *,
    context: int | str | None = None,
    concurrency: int | None = None,
    quantization: str | None = None,
) -> Size:
    """Sizes a model: an id on Hugging Face, a folder, or a GGUF file. It needs no market."""
    workload = {
        "context": context,
        "concurrency": concurrency,
        "quantization": quantization,
    }
    found = await _command.call("size", *flags(workload), "--", word(model))
    return record(Size, found, fits=[record(Fit, it) for it in found["fits"]])
