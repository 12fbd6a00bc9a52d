"""From a module that is only annotated with shardings to one device's share of it, by XLA's partitioner in jaxlib."""

import math
import re

from hlocc import private_jax
from hlocc.compiler import verified_module
from hlocc.diagnostics import InputError, Source
from hlocc.ir.attrs import CustomCall
from hlocc.ir.graph import Module
from hlocc.ir.printer import format_module
from hlocc.ir.ranks import Ranks, with_rank_counts

MANUAL_PARTS = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")  # Of `shard_map`.


def awaits_partitioning(module: Module) -> bool:
    nodes = [node for computation in module.computations for node in computation.instructions]
    if any(isinstance(node.attrs, CustomCall) and node.attrs.custom_call_target in MANUAL_PARTS for node in nodes):
        return True
    is_annotated = any(
        node.extra("sharding") or "xla.sdy." in (node.extra("frontend_attributes") or "") for node in nodes
    )
    return is_annotated and "_spmd" not in module.entry.name and Ranks.of(with_rank_counts(module)).count == 1


def partitioned(module: Module, count: int) -> Module:
    text = format_module(module.replace(num_partitions=1))
    _check_mesh(text, count)
    private_jax.import_jax("the module is not partitioned, and partitioning it")
    try:
        stablehlo = private_jax.stablehlo_of(private_jax.module_of_text(text))
    except RuntimeError as error:
        raise InputError(f"XLA cannot read the module, to partition it: {error}") from None
    shard = private_jax.partitioned(stablehlo, private_jax.partitioning_options(count, shardy="xla.sdy." in text))
    return verified_module(Source("<partitioned>", private_jax.text_of(shard, partitions=count)))


def _check_mesh(text: str, count: int) -> None:
    """XLA may abort if the shardings are for another number of devices."""
    tilings = (dims.split(",") for dims in re.findall(r"sharding=\{+devices=\[([\d,]+)\]", text))
    meshes = (re.findall(r"=(\d+)", axes) for axes in re.findall(r"#sdy\.mesh<\[([^\]]+)\]", text))
    if others := {math.prod(map(int, sizes)) for sizes in (*tilings, *meshes)} - {1, count}:
        raise InputError(f"the module's shardings are for {max(others)} devices, so it cannot run on {count}")
