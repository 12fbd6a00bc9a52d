"""Products on sm_90a: wgmma, and the persistent pipeline that TMA feeds."""

import re
from dataclasses import replace

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.hardware.atoms import MMA
from hlocc.options import Options
from hlocc.program.codec import Malformed
from hlocc.program.thunks import Launch, walk
from hlocc.program.validate import validate
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.target import TARGETS
from hlocc.tiling.products.tiles import ranked_tiles
from hlocc.tools.ptxas import assemble, disassemble, find_tool
from tests.kernels import harness
from tests.kernels.sass import hazards
from tests.kernels.test_products import matmul
from tests.support import SHARED, graph_of, needs_ptxas, needs_shared

TURNS = [(False, False), (False, True), (True, False), (True, True)]
NT = (False, True)
needs_nvdisasm = pytest.mark.skipif(not find_tool("nvdisasm"), reason="nvdisasm is absent (the extra 'sass')")


def check(body, multiprocessors=1, **options):
    return harness.check(body, arch="sm_90a", multiprocessors=multiprocessors, **options)


def planned(body, multiprocessors=1, **options):
    return harness.Outcome(harness.compiled(body, arch="sm_90a", multiprocessors=multiprocessors, **options), [])


def tilings(outcome):
    return [part.tiling for schedule in outcome.schedules for part in schedule.parts if part.tiling]


def engine_of(tiles):
    return str(tiles).split()[0]


def engines(outcome):
    return [engine_of(tiling.tiles) for tiling in tilings(outcome)]


def uses_tma(outcome):
    (tiling,) = tilings(outcome)
    return tiling.tiles.by_tma


def forced(body, engine, m, n, multiprocessors=2, **options):
    """Options under which the module's one kernel on tensor cores has these tiles."""
    outcome = planned(body, multiprocessors, **options)
    (tiling,) = tilings(outcome)
    candidates = ranked_tiles(tiling.problem, outcome.compilation.options.target)
    tiles = next(tiles for tiles in candidates if (engine_of(tiles), tiles.m, tiles.n) == (engine, m, n))
    return {"tiles": ((str(tiling.problem), str(tiles)),), "multiprocessors": multiprocessors, **options}


@pytest.mark.parametrize(
    ("engine", "dtype", "turned", "m", "n"),
    [
        ("tma", "bf16", (False, False), 128, 256),
        ("tma", "bf16", (True, False), 64, 32),
        ("tma", "f32", NT, 128, 256),
        ("relay", "bf16", (True, False), 128, 256),
        ("relay", "f16", (True, True), 128, 64),
        ("relay", "s8", NT, 64, 256),
    ],
)
def test_the_pipeline_wraps_its_ring_and_its_tiles_over_ragged_edges(engine, dtype, turned, m, n):
    body = matmul(dtype, m + 8, {"f32": 164, "s8": 560}.get(dtype, 280 if n == 256 else 616), n + 24, turned)
    outcome = check(body, **forced(body, engine, m, n, multiprocessors=3))
    ((part,),) = [schedule.parts for schedule in outcome.schedules]
    assert (part.blocks, part.grid) == (4, 3)
    assert 2 * part.tiling.depth_trips(*part.tiling.problem.products) > part.tiling.tiles.stages
    assert "cp.async.bulk.tensor" in outcome.ptx and "ld.global" not in outcome.ptx
    assert ("setmaxnreg" in outcome.ptx) == (m == 128 and (engine == "tma" or n == 256))
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize(("dtype", "turned"), [*(("bf16", turned) for turned in TURNS), ("f32", NT)])
def test_wgmma_takes_tiles_from_asynchronous_copies(dtype, turned):
    body = matmul(dtype, 136, 328, 136, turned)
    outcome = check(body, **forced(body, "wgmma", 128, 128))
    assert "wgmma.wait_group.sync.aligned 1" in outcome.ptx and "cp.async.cg" in outcome.ptx
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize("dtype", ["bf16", "f32", "s8", "f8e4m3fn"])
@pytest.mark.parametrize(("m", "k", "n"), [(97, 531, 75), (125, 9, 6)])
def test_unaligned_operands_reach_wgmma_through_registers(dtype, m, k, n):
    assert engines(check(matmul(dtype, m, k, n, NT))) == ["wgmma"]


@pytest.mark.parametrize(("dtype", "m", "turned"), [("f32", 128, (True, False)), ("bf16", 24, NT)])
def test_what_wgmma_cannot_take_stays_on_mma(dtype, m, turned):
    """Few rows are padded to 64 only by TMA, which needs aligned rows."""
    assert engines(check(matmul(dtype, m, 260, 64, turned))) == ["mma"]


def test_tma_pads_few_rows_for_wgmma():
    body = matmul("bf16", 8, 512, 64)
    check(body, **forced(body, "tma", 64, 64))


@pytest.mark.parametrize(
    ("more", "options", "types"),
    [
        ("", {}, "f16.f16"),
        ("", {"fast_math": True}, "e4m3.e4m3"),
        (", algorithm=dot_any_f8_any_f8_f32_fast_accum", {}, "e4m3.e4m3"),
    ],
)
def test_fp8_sums_lose_bits_only_on_request(more, options, types):
    assert f".f32.{types}" in check(matmul("f8e4m3fn", 72, 528, 64, NT, more), **options).ptx


def dot(rows=72, columns=40):
    return f"c = f32[{rows},{columns}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


@pytest.mark.parametrize(
    ("left", "is_box"),
    [
        ("x = bf16[90,400] parameter(0)\n a = bf16[72,264] slice(x), slice={[3:75],[8:272]}", True),
        ("x = bf16[150,264] parameter(0)\n a = bf16[72,264] slice(x), slice={[1:145:2],[0:264]}", True),
        ("x = bf16[8,9,264] parameter(0)\n a = bf16[72,264] reshape(x)", True),
        ("x = bf16[72,400] parameter(0)\n a = bf16[72,264] slice(x), slice={[0:72],[4:268]}", False),
        ("x = bf16[72,264] parameter(0)\n a = bf16[72,264] reverse(x), dimensions={0}", False),
        ("x = bf16[264] parameter(0)\n a = bf16[72,264] broadcast(x), dimensions={1}", False),
        ("x = bf16[72,264] parameter(0)\n a = bf16[72,264] abs(x)", True),
        ("x = bf16[72,264] parameter(0)\n y = bf16[72,264] parameter(2)\n a = bf16[72,264] add(x, y)", False),
        (
            """x = bf16[9,8,264] parameter(0)
            t = bf16[8,9,264] transpose(x), dimensions={1,0,2}
            a = bf16[72,264] reshape(t)""",
            False,
        ),
    ],
)
def test_tma_is_used_where_the_index_map_is_an_aligned_box(left, is_box):
    assert uses_tma(check(f"{left}\n b = bf16[264,40] parameter(1)\n {dot()}", passes=("fusion",))) == is_box


@pytest.mark.parametrize("layer", [-1, 1, 7])
def test_a_box_can_start_where_the_data_says(layer):
    body = f"""a = bf16[72,264] parameter(0)
        stack = bf16[3,264,40] parameter(1)
        layer = s32[] parameter(2)
        zero = s32[] constant(0)
        one = bf16[1,264,40] dynamic-slice(stack, layer, zero, zero), dynamic_slice_sizes={{1,264,40}}
        b = bf16[264,40] reshape(one)
        {dot()}"""
    *arrays, _ = harness.small_integers(planned(body).compilation.module)
    assert uses_tma(check(body, arrays=[*arrays, np.int32(layer)]))


def test_batches_do_not_leak_into_each_other_at_a_ragged_edge():
    body = """a = bf16[70,3,264] parameter(0)
        b = bf16[3,264,40] parameter(1)
        c = f32[3,70,40] dot(a, b), lhs_batch_dims={1}, rhs_batch_dims={0},
            lhs_contracting_dims={2}, rhs_contracting_dims={1}"""
    a, b = harness.small_integers(planned(body).compilation.module)
    a[:, 1], b[1] = np.nan, np.nan
    assert uses_tma(check(body, arrays=[a, b], multiprocessors=2))


@pytest.mark.parametrize("engine", ["tma", "relay"])
def test_the_epilogue_takes_chunks_of_every_section_and_reads_other_arrays(engine):
    body = """x = bf16[130,256] parameter(0)
        gate = bf16[256,200] parameter(1)
        up = bf16[256,200] parameter(2)
        residual = f32[130,200] parameter(3)
        weights = bf16[256,400] concatenate(gate, up), dimensions={1}
        both = f32[130,400] dot(x, weights), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        a = f32[130,200] slice(both), slice={[0:130],[0:200]}
        b = f32[130,200] slice(both), slice={[0:130],[200:400]}
        product = f32[130,200] multiply(a, b)
        y = f32[130,200] subtract(product, residual)
        ROOT z = f32[130,200] subtract(y, b)"""
    (tiling,) = tilings(check(body, **forced(body, engine, 128, 256)))
    assert tiling.problem.sections == 2 and tiling.tiles.chunks > 1


def test_other_parts_share_a_kernel_with_the_pipeline():
    outcome = check(f"""{matmul("bf16", 256, 256, 64)}
        x = f32[500] parameter(2)
        y = f32[500] negate(x)
        ROOT both = (f32[256,64], f32[500]) tuple(c, y)""")
    assert outcome.kinds == ["matmul+loop"] and uses_tma(outcome)


@pytest.mark.parametrize(
    ("images", "channels", "window", "size", "is_box"),
    [
        (128, 64, "size=3x3 pad=1_1x1_1", "3,4", True),
        (128, 64, "size=3x3 stride=2x2 pad=0_1x2_0", "1,2", True),
        (128, 64, "size=3x3 pad=0_0x0_0 lhs_dilate=2x1", "3,2", True),
        (11, 32, "size=3x3 pad=1_1x1_1", "3,4", False),
        (16, 3, "size=3x3 pad=1_1x1_1", "3,4", False),
    ],
)
def test_a_convolution_takes_one_pixel_of_many_images_as_a_box(images, channels, window, size, is_box):
    outcome = check(
        f"""x = bf16[{images},3,4,{channels}] parameter(0)
        w = bf16[3,3,{channels},16] parameter(1)
        y = f32[{images},{size},16] convolution(x, w), window={{{window}}}, dim_labels=b01f_01io->b01f""",
        disabled_passes=("convolutions",),
    )
    assert uses_tma(outcome) == is_box


def test_an_unknown_tiling_is_refused():
    body = matmul("bf16", 128, 256, 64)
    (product,) = tilings(planned(body))
    with pytest.raises(hlocc.Error, match="'tma 7x7x7' is not a tiling"):
        engines(planned(body, tiles=((str(product.problem), "tma 7x7x7"),)))


@pytest.mark.parametrize("change", [{"start": 8}, {"read": 2}, {"dims": (256,)}, {"box": (24, 128)}])
def test_a_program_whose_view_is_unsound_is_refused(change):
    executable = planned(matmul("bf16", 128, 256, 64)).compilation.executable
    validate(executable)
    (launch,) = [thunk for thunk in walk(executable.thunks) if isinstance(thunk, Launch)]
    broken = replace(launch, views=(replace(launch.views[0], **change), launch.views[1]))
    with pytest.raises(Malformed):
        validate(replace(executable, thunks=(broken,)))


@pytest.mark.simulator_only  # On a GPU these kernels race or hang.
@pytest.mark.parametrize(
    ("engine", "k", "instruction", "replacement"),
    [
        ("wgmma", 576, r"fence\.proxy\.async.*", ""),
        ("wgmma", 63, r"fence\.proxy\.async.*", ""),
        ("wgmma", 576, r"(wgmma\.wait_group\S*) 1;", r"\1 2;"),
        ("tma", 576, r"(wgmma\.wait_group\S*) 1;", r"\1 2;"),
        ("tma", 256, r"bar\.sync %.*", ""),
        ("relay", 256, r"(mbarrier\.init.*), 256;", r"\1, 128;"),
    ],
)
def test_the_sanitizer_would_notice_weaker_synchronisation(engine, k, instruction, replacement):
    body = matmul("bf16", 256, k, 32)
    compilation = planned(body, **forced(body, engine, 128, 32, multiprocessors=1)).compilation
    ptx, changes = re.subn(instruction, replacement, compilation.executable.ptx)
    assert changes
    with (
        Executor(replace(compilation.executable, ptx=ptx), Simulator(sanitize=True)) as executor,
        pytest.raises(hlocc.Error, match=r"\[\w+\]"),
    ):
        executor.run(harness.small_integers(compilation.module), Host())


def sass_of(outcome):
    """Each kernel's SASS, once ptxas has found nothing to complain of."""
    assembly = assemble(outcome.ptx)
    assert not assembly.warnings
    _, *parts = re.split(r"^\.text\.(\w+):", disassemble(assembly.cubin), flags=re.MULTILINE)
    kernels = dict(zip(parts[::2], parts[1::2]))
    for launch in outcome.compilation.kernels.launches.values():
        resources = assembly.kernels[launch.kernel]
        assert resources.spill_bytes == resources.stack_bytes == 0
        assert hazards(kernels[launch.kernel]) == set()
        assert launch.shared_bytes <= outcome.compilation.options.target.shared_bytes
        if "USETMAXREG" in kernels[launch.kernel]:  # With fewer to start with, a warpgroup would wait for ever.
            assert resources.registers == 65536 // launch.block[0] // 8 * 8
    return list(kernels.values())


@needs_ptxas
@needs_nvdisasm
def test_a_register_of_a_wgmma_in_flight_would_be_noticed_in_the_sass():
    body = """q = bf16[128,64] parameter(0)
        k = bf16[64,1024] parameter(1)
        v = bf16[1024,64] parameter(2)
        s = bf16[128,1024] dot(q, k), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ROOT o = bf16[128,64] dot(s, v), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    (sass,) = sass_of(planned(body, **forced(body, "tma-once", 128, 128, multiprocessors=1)))
    from_registers = re.search(r"HGMMA\S+ R\d+, (R\d+), .*;", sass)
    move = f"MOV {from_registers[1]}, RZ "
    assert hazards(sass.replace(from_registers[0], f"{from_registers[0]}\n/*0*/ {move};")) == {move}
    assert hazards(re.sub(r"(DEPBAR\.LE gsb0), 0x1", r"\1, 0x2", sass))


def workload(name, arch="sm_90a"):
    module = graph_of((SHARED / "workloads" / "full" / f"{name}.hlo").read_text())
    return harness.Outcome(Compilation(module, Options(target=TARGETS[arch])), [])


@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize(("engine", "n", "trades"), [("tma", 16, True), ("relay", 256, True), ("relay", 128, False)])
def test_a_kernel_starts_with_the_registers_that_it_shares_out(engine, n, trades):
    body = matmul("bf16", 128, 256, n)
    (sass,) = sass_of(planned(body, **forced(body, engine, 128, n)))
    assert ("USETMAXREG" in sass) == trades


@needs_shared
@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize("name", ["matmul_bf16", "matmul_tf32_nt", "mlp_block", "resnet18"])
def test_full_size_products_use_hoppers_instructions_and_waste_little(name):
    outcome = workload(name)
    for tiling in tilings(outcome):
        problem, tiles = tiling.problem, tiling.tiles
        depths = [product.k for product in problem.products]
        executed = tiling.blocks * tiles.m * tiles.n * sum(-(-k // tiles.k) * tiles.k for k in depths)
        assert executed <= 1.25 * problem.batch * problem.m * problem.n * sum(depths)
        assert executed <= 10**9 or tiles.atom is not MMA
    assert any("HGMMA" in sass and "UTMALDG" in sass for sass in sass_of(outcome))


@needs_shared
@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize("arch", sorted(set(TARGETS) - {"sm_90a"}))
@pytest.mark.parametrize("name", ["matmul_bf16", "matmul_tf32_nt"])
def test_other_targets_keep_mma_and_128_bit_loads(arch, name):
    (sass,) = sass_of(workload(name, arch))
    loads = re.findall(r"\bLDG(?:STS)?\.\S*", sass)
    assert "HMMA" in sass and loads and all(".128" in load for load in loads)


@pytest.mark.parametrize(
    ("engine", "dtype", "turned", "n", "rest"),
    [
        ("tma", "bf16", (True, False), 160, ""),
        ("tma", "bf16", NT, 144, "ROOT y = bf16[120,N] convert(c)"),
        ("tma", "f16", (False, False), 224, "ROOT y = f16[120,N] convert(c)"),
        ("tma", "f32", NT, 208, ""),
        ("tma", "s8", NT, 112, ""),
        ("relay", "bf16", NT, 176, "x = f32[120,N] parameter(2)  ROOT y = add(c, x)"),
        ("wgmma", "bf16", NT, 144, ""),
    ],
)
def test_a_width_between_the_usual_ones(engine, dtype, turned, n, rest):
    columns = 3 * n - 8
    body = f"{matmul(dtype, 120, 528, columns, turned)}\n{rest.replace('N]', f'{columns}]')}"
    (tiling,) = tilings(check(body, **forced(body, engine, 128, n, multiprocessors=3)))
    assert (tiling.tiles.n, tiling.blocks) == (n, 3)


@pytest.mark.parametrize(
    ("m", "n", "turned"), [(3072, 768, (True, False)), (2560, 2560, NT), (1280, 5120, NT), (2048, 3584, (False, False))]
)
def test_the_last_wave_is_nearly_full(m, n, turned):
    (tiling,) = tilings(planned(matmul("bf16", m, 4096, n, turned), 132))
    slots = -(-tiling.blocks // 132) * 132
    assert m * n / (slots * tiling.tiles.m * tiling.tiles.n) > 0.84


@needs_ptxas
@pytest.mark.parametrize("n", [144, 192, 208, 256])
def test_a_long_epilogue_spills_at_no_width(n):
    lines = [f"u = f32[8448,{2 * n}] parameter(2)", "x0 = add(c, u)"]
    for i in range(6):
        lines += [f"e{i} = exponential(x{i})", f"x{i + 1} = divide(e{i}, {f'x{i - 1}' if i else 'u'})"]
    lines += ["y0 = add(x6, c)", *(f"y{i + 1} = multiply(y{i}, e{i})" for i in range(6))]
    body = "\n".join([matmul("bf16", 8448, 4096, 2 * n, NT), *lines])
    outcome = planned(body, **forced(body, "relay", 128, n, multiprocessors=132))
    assert [kernel.spill_bytes for kernel in assemble(outcome.ptx).kernels.values()] == [0]
