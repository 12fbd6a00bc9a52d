"""What one rank asks of its engine and its device. No process is started."""

from unittest.mock import Mock

from hlocc.ir.dtypes import DType
from hlocc.program.executable import Executable
from hlocc.program.thunks import Collective
from hlocc.runtime.collectives.engine import Call, Clique
from hlocc.runtime.collectives.peers import Peers
from hlocc.runtime.collectives.simulated import POISON, SimulatedEngine
from tests.program.support import array


def test_a_gather_spoils_the_whole_of_its_result_when_it_starts():
    device = Mock()
    SimulatedEngine(device, Mock(rank=0)).start(Clique(((0, 1, 2),)), [Call("all_gather", 256, 512, 8)])
    device.fill.assert_called_once_with(512, POISON, 24)


def test_an_empty_array_does_not_lend_its_type_to_the_next():
    engine, empty = Mock(ranks=Mock(rank=0, size=1)), array(0, DType.S32, 0)
    operands, results = (empty, array(1, DType.F64, 3)), (empty, array(2, DType.F64, 3))
    thunk = Collective("sum", "all-reduce", operands, results, ((0,),), "add")
    executable = Executable("m", "sm_80", (), (), (), (thunk,))
    Peers(executable, Mock(), Mock(), engine, lambda part: 256 * part.allocation).run(thunk)
    engine.start.assert_called_once_with(Clique(((0,),)), [Call("all_reduce", 256, 512, 3, DType.F64, "add")])
