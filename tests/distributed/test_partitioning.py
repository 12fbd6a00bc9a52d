"""`hlocc run --ranks` on modules that are only annotated."""

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("jax")

EXPORT = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
mesh = Mesh(jax.devices(), ("x",))
rows, x = NamedSharding(mesh, P("x")), np.zeros((8, 8), np.float32)
gathering = lambda x: x @ jax.lax.all_gather(x, "x", tiled=True)
manual = jax.shard_map(gathering, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
for name, function in {"automatic": lambda x: x @ x, "manual": manual}.items():
    lowered = jax.jit(function, in_shardings=rows, out_shardings=rows).lower(x)
    open(f"{name}.hlo", "w").write(lowered.as_text(dialect="hlo"))
    open(f"{name}.mlir", "w").write(lowered.as_text())
"""
BEFORE_SHARDY = """HloModule square, num_partitions=4
ENTRY main {
  x = f32[8,8] parameter(0), sharding={devices=[4,1]<=[4]}
  ROOT y = f32[8,8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[4,1]<=[4]}
}
"""
X = np.arange(64, dtype=np.float32).reshape(8, 8) % 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("annotated")
    subprocess.run([sys.executable, "-c", EXPORT], cwd=folder, check=True)
    (folder / "old.hlo").write_text(BEFORE_SHARDY)
    for rank, (rows, product) in enumerate(zip(np.split(X, 4), np.split(X @ X, 4))):
        np.savez(folder / f"in{rank}.npz", rows)
        np.savez(folder / f"out{rank}.npz", product)
    return folder


@pytest.mark.parametrize("name", ["automatic.hlo", "manual.hlo", "automatic.mlir", "manual.mlir", "old.hlo"])
def test_each_rank_computes_its_shard(hlocc, folder, name):
    arrays = "-i", folder / "in{rank}.npz", "--expect", folder / "out{rank}.npz"
    assert "all 4 ranks match" in hlocc("run", folder / name, "--ranks", 4, "--device", "reference", *arrays).stderr


@pytest.mark.parametrize("name", ["automatic.hlo", "manual.hlo", "old.hlo"])
def test_the_shardings_decide_the_number_of_ranks(hlocc, folder, name):
    assert "for 4 devices" in hlocc("run", folder / name, "--ranks", 2, "--device", "reference", status=2).stderr
