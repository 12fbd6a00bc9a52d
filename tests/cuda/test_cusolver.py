"""Library calls through the real bindings, over the stand-in cuSOLVER."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.ir.dtypes import DType
from hlocc.ir.library_calls import ROUTINES, SOLVER_TYPES, WITH_FREE_SIGNS, result_shapes
from hlocc.ir.shapes import Shape
from hlocc.program.executable import Executable
from hlocc.program.file import format_program
from hlocc.program.signature import ArraySpec
from hlocc.program.thunks import Allocation, BufferSlice, DeviceArray, LibraryCall
from tests.legalise.support import module_of
from tests.legalise.test_cusolver import ALWAYS, assert_as_the_reference, every_routine, four_matrices

OPERANDS = {  # Batch, columns and rows. The others take one square matrix.
    "getrf": [(2, 7, 4)],
    "geqrf": [(2, 4, 7)],
    "orgqr": [(2, 5, 7), (2, 3)],
    **{routine: [(2, 4, 7), (2, 3, 7), (2, 3)] for routine in ("ormqr", "ormqr_adjoint")},
}


def one_call(routine, dtype):
    operands = [Shape(dtype, dims) for dims in OPERANDS.get(routine, [(2, 6, 6)])]
    shapes, count = [*operands, *result_shapes(routine, operands)], len(operands)
    arrays = tuple(
        DeviceArray(ArraySpec(f"x{i}", x.dtype, x.dims), BufferSlice(i, 0, x.bytes)) for i, x in enumerate(shapes)
    )
    allocations = tuple(Allocation("parameter" if i < count else "result", x.bytes) for i, x in enumerate(shapes))
    call = LibraryCall("call", "cusolver", routine, arrays[:count], arrays[count:])
    return Executable("m", "sm_90a", call.operands, call.results, allocations, (call,), ptx=NO_KERNELS)


NO_KERNELS = ".version 8.0\n.target sm_80\n.address_size 64\n"


@pytest.mark.parametrize("dtype", SOLVER_TYPES, ids=str)
def test_each_routine_agrees_with_its_stand_in(cusolver, dtype):
    generator = np.random.default_rng(0)
    for routine in ROUTINES:
        program = hlocc.load(format_program(one_call(routine, dtype)))
        arrays = []
        for spec in program.parameters:
            real, imaginary = generator.normal(size=(2, *spec.shape))
            arrays.append((real + 1j * imaginary if dtype.is_complex else real).astype(spec.dtype))
        arrays[0] += 10 * np.eye(*arrays[0].shape[1:], dtype=arrays[0].dtype) * (routine == "potrf")
        pairs = list(zip(program.run(arrays, "cuda"), program.run(arrays, "sim")))
        for got, want in pairs[routine.startswith("gesvd") :]:  # Those destroy their matrix.
            size = abs if routine in WITH_FREE_SIGNS else np.asarray
            np.testing.assert_allclose(size(got), size(want), rtol=1e-4, atol=1e-4, err_msg=routine)
    assert len(cusolver.calls) == 2 * len(ROUTINES)


def test_a_program_again_and_again(cusolver, driver):
    """The kernels between the calls become graphs, and the calls stay outside them."""
    module, a = every_routine(DType.F32), four_matrices(DType.F32)
    with hlocc.load(Compilation(module, ALWAYS).emit("program")).open("cuda") as run:
        for _ in range(2):
            assert_as_the_reference(run([a]), module, a)
        assert "cuGraphLaunch" in driver.calls and cusolver.calls.count("Xgesvd") == 2 * len(a)

        cusolver.calls.clear()
        a[:2, :, 2] = 0  # The polar method perturbs a singular matrix, so the other one must run too.
        *_, values, u, v_adjoint, _, _ = run([a])
        assert cusolver.calls.count("Xgesvd") == 2 * len(a)
        np.testing.assert_allclose((u * values[:, None] @ v_adjoint)[:2], a[:2], atol=2e-5)


def test_the_file_has_format_2_and_its_shapes_are_checked():
    executable = one_call("getrf", DType.F32)
    assert format_program(executable).startswith("// hlocc program, format 2")
    for routine in ("geqrf", "unknown"):
        with pytest.raises(hlocc.InputError, match="do not agree"):
            hlocc.load(format_program(replace(executable, thunks=(replace(executable.thunks[0], routine=routine),))))


def test_it_is_no_obstacle_and_the_listing_names_it():
    compilation = Compilation(module_of("a = f32[4,4] parameter(0)  b = cholesky(a)"), ALWAYS)
    assert "cusolver potrf (f32[1,4,4]" in compilation.emit("thunks") and not compilation.warnings


def test_without_the_bindings(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    with pytest.raises(hlocc.DeviceError, match=r"needs cuSOLVER.*--no-libraries"):
        hlocc.load(format_program(one_call("potrf", DType.F32))).run([np.ones((2, 6, 6), np.float32)], "cuda")
