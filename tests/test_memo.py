import gc
import weakref

from tests.kernels.harness import compiled


def test_nothing_keeps_a_graph_alive_once_it_is_compiled():
    compilation = compiled("""
        x = f32[64,64] parameter(0)
        zero = f32[] constant(0)
        product = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ROOT total = reduce(product, zero), dimensions={1}, to_apply=add_f32""")
    assert compilation.executable.ptx
    reducers = [weakref.ref(computation) for computation in compilation.optimised.computations]
    del compilation
    gc.collect()
    gc.collect()  # What the first frees may be the keys of weak dictionaries.
    assert [reducer() for reducer in reducers] == [None] * len(reducers)
