"""The ways into shared memory: one function for each copy atom. And the way out by TMA."""

from hlocc.codegen.builder import Value
from hlocc.codegen.indices import choose
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, load, predicated, store, vectors
from hlocc.codegen.roles import thread_index
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.tile import Tile, each, points, registers
from hlocc.codegen.words import operand_list, to_words
from hlocc.hardware.atoms import CP_ASYNC, STMATRIX, STORE, TMA
from hlocc.index.digits import vector_run
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.kernel.steps import Stage, View, WriteBoxes
from hlocc.target import WARPGROUP_SIZE

SQUARE_VALUES = 8  # What a thread holds of a square of 16 by 16.


def emit_stage(k: Kernel, stage: Stage) -> None:
    {STORE: _store, STMATRIX: _store_matrices, CP_ASYNC: _copy, TMA: _copy_boxes}[stage.copy](k, stage)


def to_tf32(value: Value) -> Value:
    """Tensor cores would truncate. From sm_90 on, one instruction rounds, and takes ties to even as TMA does."""
    mode = "rn" if value.builder.options.target.capability >= 90 else "rna"
    (bits,) = value.builder.asm(f"cvt.{mode}.tf32.f32 $0, $1;", [DType.U32], value.bitcast(DType.F32))
    return bits.bitcast(value.dtype)


def masked(k: Kernel, access: Access) -> Tile[Value]:
    """Zero where the guards fail."""
    values = k.read(access.node, access.at)
    if not access.guards:
        return values
    return each(lambda there, value: choose(there, value, value.like(0)), k.holds(access.guards), values)


def _store(k: Kernel, stage: Stage) -> None:
    node, at, guards = stage.value
    values = each(lambda value: convert(value, stage.buffer.dtype), k.read(node, at))
    if guards:
        values = each(lambda there, value: choose(there, value, value.like(0)), k.holds(guards), values)
    values = each(to_tf32, values) if stage.rounds else values
    store(k.indices, k.shared.buffer(stage.buffer, stage.lag), stage.slot, values, stage.guards)


def round_in_place(k: Kernel, stage: Stage) -> None:
    buffer = k.shared.buffer(stage.buffer)
    values = load(k.indices, buffer, stage.slot, stage.guards)
    store(k.indices, buffer, stage.slot, each(to_tf32, values), stage.guards)


def _store_matrices(k: Kernel, stage: Stage) -> None:
    assert stage.layout
    values, buffer = k.read(stage.value.node, stage.value.at), k.shared.buffer(stage.buffer)
    opcode = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * stage.transposed}.shared.b16"
    places = points(stage.layout.digits)
    for start in range(0, len(places), SQUARE_VALUES):
        if (is_wanted := k.indices.holds(stage.guards, places[start])) is False:
            continue
        words = to_words([values[point] for point in places[start : start + SQUARE_VALUES]])
        address = buffer.address(k.indices, stage.slot, places[start])
        text = f"{opcode} {address.text(0)}, {operand_list(1, len(words))};"
        predicated(is_wanted, text, [], address.register, *words)


def _copy(k: Kernel, stage: Stage) -> None:
    buffer, size = k.shared.buffer(stage.buffer, stage.lag), stage.vector * stage.buffer.dtype.bytes
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    along, _ = vector_run(stage.slot, (), stage.vector)
    for point, *_ in vectors(registers([stage.slot]), along, stage.vector):
        if (is_wanted := k.indices.holds(stage.guards, point)) is False:
            continue
        # A copy of 0 bytes reads nothing and fills its place with zeros.
        source, taken = None, k.builder.constant(0, DType.U32)
        for access in stage.sources:
            there = k.indices.holds(access.guards, point)
            address = k.inputs[access.node].address(k.indices, access.offset, point)
            if source:
                address = Address(
                    choose(there, address.register + (address.immediate - source.immediate), source.register),
                    source.immediate,
                )
            source, taken = address, choose(there, taken.like(size), taken)
        assert source
        destination = buffer.address(k.indices, stage.slot, point)
        text = f"{opcode} {destination.text(0)}, {source.text(1)}, {size}, $2;"
        predicated(is_wanted, text, [], destination.register, source.register, taken)


def _copy_boxes(k: Kernel, stage: Stage) -> None:
    """The stage's mbarrier counts their bytes as they land."""
    assert stage.buffer.ring
    tile, mbarrier = k.shared.buffer(stage.buffer).pointer, k.shared.mbarrier(stage.buffer.ring, "full")
    for box in stage.boxes:
        rank, width = len(box.corner), box.view.node.shape.dtype.bytes
        tensor_map = _tensor_map(k, box.view, stage.rounds)
        opcode = f"cp.async.bulk.tensor.{rank}d.shared::cta.global.mbarrier::complete_tx::bytes"
        text = f"{opcode} [$0], [$1, {{{', '.join(f'${3 + d}' for d in range(rank))}}}], [$2];"
        for panel in points(registers([box.slot])):
            destination = tile + k.indices.value(box.slot * width, panel)
            corner = [k.indices.value(coordinate, panel, DType.S32) for coordinate in box.corner]
            k.builder.asm(text, [], destination, tensor_map, mbarrier, *corner, ordered=True)


def write_boxes(k: Kernel, write: WriteBoxes) -> None:
    """They are one bulk group."""
    box, rank, tile = write.box, len(write.box.corner), k.shared.buffer(write.buffer)
    opcode = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    text = f"{opcode} [$0, {{{', '.join(f'${2 + d}' for d in range(rank))}}}], [$1];"
    with k.builder.when((thread_index(k.builder) & WARPGROUP_SIZE - 1).eq(0)):
        tensor_map = _tensor_map(k, box.view, rounds=False)
        for panel in points(registers([box.slot])):
            source = tile.pointer + k.indices.value(box.slot * tile.dtype.bytes, panel, DType.S32)
            corner = [k.indices.value(coordinate, panel, DType.S32) for coordinate in box.corner]
            k.builder.asm(text, [], tensor_map, source, *corner, ordered=True)
        k.builder.asm("cp.async.bulk.commit_group;", [], ordered=True)


def _tensor_map(k: Kernel, view: View, rounds: bool) -> Value:
    number = k.tensor_maps.setdefault((view, rounds), len(k.tensor_maps))
    return k.builder.emit(f"ptrtoint ptr %map{number} to i64", DType.S64)
