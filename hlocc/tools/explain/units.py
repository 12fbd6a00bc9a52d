"""Amounts in three digits and a unit. web/common.js does the same for the page."""

from collections.abc import Sequence


def format_bytes(size: int) -> str:
    return _scaled(size, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def format_time(us: float) -> str:
    return _scaled(us, 1000, (" us", " ms", " s"))


def format_flops(count: int) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T", "P"))


def _scaled(amount: float, step: int, units: Sequence[str]) -> str:
    power = next((i for i in range(len(units)) if amount < step ** (i + 1)), len(units) - 1)
    scaled = amount / step**power
    return f"{scaled:.3g}{units[power]}" if scaled < 999.5 else f"{scaled:,.0f}{units[power]}"
