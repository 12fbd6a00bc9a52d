"""Large arrays that are cheaper to compute twice than to store."""

from tests.kernels.harness import check, compiled


def lengths(n):
    pairs = f"s32[{n},{n},3]"
    return f"""
        x = s32[{n},3] parameter(0)
        zero = s32[] constant(0)
        a = {pairs} broadcast(x), dimensions={{0,2}}
        b = {pairs} broadcast(x), dimensions={{1,2}}
        d = {pairs} subtract(a, b)
        squares = {pairs} multiply(d, d)
        r = s32[{n},{n}] reduce(squares, zero), dimensions={{2}}, to_apply=add_s32
    """


def widened(rows):
    """Narrow values that are made of wide ones are widened, and needed again after a sum over all of them."""
    narrow, wide = f"s8[{rows},256]", f"s32[{rows},256]"
    return f"""
        zero = s32[] constant(0)
        y = {wide} parameter(0)
        z = {wide} parameter(1)
        scaled = {wide} multiply(y, z)
        h = {narrow} convert(scaled)
        w = {wide} convert(h)
        sums = s32[{rows}] reduce(w, zero), dimensions={{1}}, to_apply=add_s32
        total = s32[] reduce(sums, zero), dimensions={{0}}, to_apply=maximum_s32
        totals = {wide} broadcast(total), dimensions={{}}
        mixed = {wide} xor(w, totals)
        ROOT r = s32[256] reduce(mixed, zero), dimensions={{0}}, to_apply=add_s32
    """


def test_the_narrow_form_of_an_array_is_stored():
    assert compiled(widened(2**16)).stats["temp_bytes"] < 1.1 * 2**16 * 256


def test_values_of_what_is_recomputed(monkeypatch):
    monkeypatch.setattr("hlocc.passes.fusion.recomputing.SMALLEST_BYTES", 2**14)
    assert 2048 * 256 <= check(widened(2048)).compilation.stats["temp_bytes"] < 2 * 2048 * 256


def test_short_rows_that_load_nothing_are_summed_by_one_thread():
    assert check(lengths(40), multiprocessors=1).kinds == ["loop"]
