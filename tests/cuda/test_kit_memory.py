"""The kit's check of the allowance for the driver."""

import pytest

from scripts.gpu_kit.cases import Failed
from scripts.gpu_kit.steps.memory import allocate_the_limit


def test_it_passes_only_if_the_default_limit_can_be_allocated(driver, monkeypatch):
    (figures,) = allocate_the_limit()
    assert 0 < figures["driver_bytes"] < driver.memory_bytes - figures["limit_bytes"]
    monkeypatch.setattr("hlocc.devices.DRIVER_BYTES", 0)
    with pytest.raises(Failed, match="DRIVER_BYTES is too small"):
        list(allocate_the_limit())
