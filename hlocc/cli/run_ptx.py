"""`hlocc run-ptx`"""

from contextlib import closing
from pathlib import Path

import click

from hlocc.cli.flags import INPUT, OUTPUT, device_flag, profile_flag, sanitize_flag, will_read
from hlocc.cli.terminal import report, table
from hlocc.diagnostics import InputError
from hlocc.tools.files import STANDARD_STREAM


@click.command("run-ptx")
@click.argument("launch", metavar="NAME.json", type=INPUT)
@click.option("-i", "--input", "inputs", type=INPUT, metavar="NPZ", help="The first contents of the buffers, by name.")
@click.option("-o", "--output", type=OUTPUT, metavar="NPZ", help="Save the output buffers, by name.")
@device_flag
@sanitize_flag
@profile_flag
def run_ptx(launch: str, inputs: str | None, output: str | None, device: str, sanitize: bool, profile: bool) -> None:
    """Launch a kernel of NAME.ptx, from any compiler, as NAME.json describes.

    \b
    NAME.json:
      {"entry": "scale", "grid": [4], "block": [256], "dynamic_shared_bytes": 0,
       "buffers": {"x": {"dtype": "f32", "shape": [1000]}}, "outputs": {"x": {}},
       "params": [{"kind": "buffer", "name": "x"}, {"kind": "scalar", "type": "s32", "value": 1000}]}

    \b
    Example:
      hlocc run-ptx scale.json -i in.npz -o out.npz --sanitize
    """
    from hlocc.cli.profile import format_profile
    from hlocc.devices import open_device
    from hlocc.tools.arrays import read_arrays
    from hlocc.tools.compare import format_shape, summary
    from hlocc.tools.run_ptx import PtxLaunch, write_buffers

    if launch.endswith(".ptx") or launch == STANDARD_STREAM:
        raise InputError("name the JSON file that describes the launch; the PTX file is found beside it")
    if output and output.endswith(".npy"):
        raise InputError(f"cannot write {output}: buffers are saved by name, so name an .npz file")
    described = PtxLaunch(Path(launch))
    will_read(Path(launch).with_suffix(".ptx"))
    arrays = {given.name or f"arr_{n}": given.array for n, given in enumerate(read_arrays(inputs) if inputs else [])}
    with closing(open_device(device, sanitize=sanitize, profile=profile)) as opened:
        if device == "auto":
            report(f"running on {opened.description}")
        results = described.run(opened, arrays)
        profiled = format_profile(opened) if profile else ""
    if output:
        write_buffers(output, results)
    rows = [(name, format_shape(array), summary(array)) for name, array in results.items()]
    shown = "\n\n".join(filter(None, [table(("buffer", "type", "values"), rows, text_columns=3), profiled]))
    click.echo(shown, err=output == STANDARD_STREAM)
