"""`hlocc import`"""

import click

from hlocc.cli.flags import INPUT, OUTPUT
from hlocc.ir.limits import MAX_TEXT_BYTES
from hlocc.tools.files import display_name, read_bytes, write_text


@click.command("import")
@click.argument("file", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, default="-", metavar="OUT", help="Write here, not to standard output.")
def import_(file: str, output: str) -> None:
    """Turn FILE (- for standard input) into HLO text. It is StableHLO, a binary HLO proto, or a jax.export file.

    This needs JAX: the extra 'jax'. Other commands take such files as they are.

    \b
    Examples:
      hlocc import m.mlir -o m.hlo
      hlocc import module_0000.before_optimizations.hlo.pb | hlocc run -
    """
    from hlocc.syntax.source import read_source
    from hlocc.tools.formats import converted, other_format
    from hlocc.tools.importing import to_hlo_text

    name, data = display_name(file), read_bytes(file, MAX_TEXT_BYTES)
    text = read_source(data, name)
    if other_format(data, text) == "a file of jax.export":
        write_text(output, converted(data, text, name, lambda parameters: None))
    else:
        write_text(output, to_hlo_text(data, name))
