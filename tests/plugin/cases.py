"""Ordinary JAX code, for a process whose back end is hlocc. `test_plugin.py` and the GPU kit start that process."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.arange(24, dtype=np.float32).reshape(4, 6)
Failure = jax.errors.JaxRuntimeError
needs_four = pytest.mark.skipif(jax.device_count() < 4, reason="there are fewer than four devices")


def test_it_is_the_default():
    assert jax.default_backend() == "hlocc" and jnp.ones(1).device.platform == "hlocc"


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "float8_e4m3fn", "bfloat16", "complex64"])
def test_arrays_go_there_and_back_in_any_order_of_memory(dtype):
    x = (X % 7).astype(jnp.dtype(dtype))
    for view in (x, x.T, x[::-1, ::2], x[:0], x[1, 2], np.broadcast_to(x[0], (3, 6))):
        np.testing.assert_array_equal(np.asarray(jax.device_put(view)), np.asarray(view), strict=True)


def test_donation():
    step = jax.jit(lambda x, y: x + y, donate_argnums=0)
    x, y = jnp.array(X), jnp.array(X)
    address, total = x.unsafe_buffer_pointer(), step(x, y)
    assert total.unsafe_buffer_pointer() == address != y.unsafe_buffer_pointer()
    assert x.is_deleted() and not y.is_deleted() and (np.asarray(total) == 2 * X).all()
    with pytest.raises((Failure, ValueError), match="donated"):
        step(y, y)
    assert (np.asarray(y) == X).all()


def test_a_call_returns_before_its_work_is_done():
    gate = threading.Event()
    result = jax.jit(lambda x: jax.pure_callback(lambda x: (gate.wait(20), x)[1], x, x) + 1)(X)
    assert not result.is_ready()
    gate.set()
    assert (np.asarray(result) == X + 1).all()


def test_callbacks_keep_their_order(capsys):
    seen = []

    def step(i, x):
        jax.debug.print("at {}", i, ordered=True)
        return io_callback(lambda x: (seen.append(int(x)), x * 2)[1], x, x, ordered=True)

    assert jax.jit(lambda x: jax.lax.fori_loop(0, 3, step, x))(jnp.int32(1)) == 8
    jax.effects_barrier()
    assert seen == [1, 2, 4] and capsys.readouterr().out == "at 0\nat 1\nat 2\n"


def test_a_callback_may_read_an_array_of_the_device():
    table = jnp.array(X) * 2
    assert (np.asarray(jax.pure_callback(lambda x: np.asarray(x) + np.asarray(table), table, X)) == 3 * X).all()


def test_a_failure_reaches_whatever_is_made_from_its_results():
    def fail(x):
        raise ValueError("no luck")

    spoilt = jax.jit(lambda x: jax.pure_callback(fail, x, x))(X) + 1
    with pytest.raises(Failure, match="no luck"):
        spoilt.block_until_ready()
    assert jnp.ones(2).sum() == 2


def test_what_hlocc_cannot_run_is_an_exception():
    with pytest.raises(Failure, match="no code for the custom call 'absent'"):
        jax.ffi.ffi_call("absent", jax.ShapeDtypeStruct((2,), "float32"))(X)


def test_running_out_of_memory_names_the_largest_buffers():
    held = jax.device_put(np.ones((512, 1024), np.float32))
    with pytest.raises(Failure, match=r"(?s)RESOURCE_EXHAUSTED.*f32\[1048576,1048576\].*f32\[512,1024\]"):
        jnp.ones((2**20, 2**20)).block_until_ready()
    assert held[0, 0] == 1


def test_memory_is_let_go():
    def in_use():
        gc.collect()
        jnp.zeros(()).block_until_ready()
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    before = in_use()
    arrays = [jax.device_put(np.ones(1 << 18, np.float32)) for _ in range(3)]
    assert (in_use() - before) >> 20 == 3
    arrays[0].delete()
    assert (in_use() - before) >> 20 == 2
    del arrays
    assert in_use() - before < 1 << 10


def test_what_is_compiled_describes_itself():
    compiled = jax.jit(lambda x, y: (x + 1, y @ y.T), donate_argnums=0).lower(X, X).compile()
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.alias_size_in_bytes) == (192, 160, 96)
    assert "is_scheduled=true" in compiled.as_text() and " fusion(" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] == 2 * 4 * 4 * 6
    assert "HloModule" in jax.jit(abs).lower(jax.device_put(X, jax.devices("cpu")[0])).compile().as_text()


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "inv", "cholesky", "eigvals"])
def test_linear_algebra(name):
    matrix = X @ X.T / 100 + np.eye(4, dtype=np.float32)
    got, want = (np.sort(np.asarray(getattr(module.linalg, name)(matrix)).real) for module in (jnp, np))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_threads():
    step = jax.jit(lambda x, scale: x * scale)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda scale: np.asarray(step(step(X, scale), 2)), range(100)))
    np.testing.assert_equal(results, [2 * scale * X for scale in range(100)])


def test_a_loop_may_keep_every_result():
    step, x, kept = jax.jit(lambda x: (x + 1, x.sum()), donate_argnums=0), jnp.array(X), []
    for _ in range(50):
        x, total = step(x)
        kept.append(total)
    assert [float(total) for total in kept] == [(X + i).sum() for i in range(50)]


def sharded(array, *axes):
    return jax.device_put(
        array, NamedSharding(Mesh(np.array(jax.devices()[3::-1]).reshape(2, 2), ("a", "b")), P(*axes))
    )


@needs_four
def test_a_sharded_product():
    x = sharded(X, "a", "b")
    product = jax.jit(lambda x: x @ x.T)(x)
    assert len(product.devices()) == 4 and (np.asarray(product) == X @ X.T).all()


@needs_four
def test_a_sharded_argument_is_donated():
    x = sharded(X, "a", "b")
    assert (np.asarray(jax.jit(lambda x: x + x.sum(), donate_argnums=0)(x)) == X + X.sum()).all() and x.is_deleted()


@needs_four
def test_a_sharded_program_prints_the_whole_array_once(capsys):
    jax.jit(lambda x: jax.debug.print("{}", x[:, 0]))(sharded(X, "a", "b"))
    jax.effects_barrier()
    assert capsys.readouterr().out == f"{X[:, 0]}\n"


@needs_four
def test_shard_map_and_pmap():
    x = sharded(X, "a")
    swap = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "a", [(0, 1), (1, 0)]), mesh=x.sharding.mesh, in_specs=P("a"), out_specs=P("a")
    )
    assert (np.asarray(jax.jit(swap)(x)) == np.roll(X, 2, 0)).all()
    totals = jax.pmap(lambda row: jax.lax.psum(row, "i") + jax.lax.axis_index("i"), "i")(X)
    assert (np.asarray(totals) == X.sum(0) + np.arange(4)[:, None]).all()


@needs_four
def test_one_devices_failure_is_that_of_all_and_the_next_run_works():
    def check(row):
        if row[0] == 99:
            raise ValueError("no luck")
        return row

    total = jax.pmap(lambda row: jax.lax.psum(jax.pure_callback(check, row, row), "i"), "i")
    for shard in total(np.where(X == 12, 99, X)).addressable_shards:
        with pytest.raises(Failure, match="no luck"):
            shard.data.block_until_ready()
    assert (np.asarray(total(X)) == X.sum(0)).all()


@needs_four
def test_an_array_moves_between_devices():
    moved = jax.device_put(jax.device_put(jnp.array(X) + 1, jax.devices()[2]) * 2, jax.devices("cpu")[0])
    back = jax.device_put(moved, jax.devices()[1])
    assert back.device.id == 1 and (np.asarray(back) == 2 * X + 2).all()
