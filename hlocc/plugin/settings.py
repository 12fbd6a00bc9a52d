"""`HLOCC_FLAGS` and `HLOCC_SIM_DEVICES`."""

import os
import shlex
from itertools import count, takewhile
from pathlib import Path

import click

from hlocc.cli.flags import FOLDER, compile_flags, device_flag, sanitize_flag
from hlocc.devices import open_device, usable_gpu
from hlocc.diagnostics import InputError
from hlocc.options import Options
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu
from hlocc.support.frozen import frozen

MOST_SIM_DEVICES = 256  # Each has a thread.


@frozen
class Settings:
    options: Options
    devices: tuple[Device, ...]
    dump: Path | None


def read_settings() -> Settings:
    read: list[Settings] = []

    @click.command(add_help_option=False)
    @click.option("--dump", type=FOLDER)
    @device_flag
    @sanitize_flag
    @compile_flags
    def flags(dump: Path | None, device: str, sanitize: bool, options: Options) -> None:
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
        read.append(Settings(options, _open_devices(device, sanitize), dump and dump.absolute()))

    try:
        flags.main(shlex.split(os.environ.get("HLOCC_FLAGS", "")), "HLOCC_FLAGS", standalone_mode=False)
    except click.ClickException as error:
        raise InputError(f"HLOCC_FLAGS: {error.format_message()}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"HLOCC_FLAGS: {error}") from None
    return read[0]


def _open_devices(name: str, sanitize: bool) -> tuple[Device, ...]:
    """All GPUs that are like the first, or else simulators."""
    asked = os.environ.get("HLOCC_SIM_DEVICES") or "1"
    if not (asked.isdecimal() and 1 <= int(asked) <= MOST_SIM_DEVICES):
        raise InputError(f"HLOCC_SIM_DEVICES must be a number from 1 to {MOST_SIM_DEVICES}, not '{asked}'")
    if first := as_gpu(device := open_device(name, sanitize=sanitize)):
        from hlocc.runtime.cuda.device import CudaDevice

        others = filter(None, takewhile(bool, map(usable_gpu, count(1))))
        return (first, *(CudaDevice(gpu) for gpu in others if gpu.arch == first.gpu.arch))
    return (device, *(open_device("sim", sanitize=sanitize) for _ in range(int(asked) - 1)))
