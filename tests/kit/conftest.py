import shutil
import sys

import pytest


@pytest.fixture(autouse=True)
def stand_in_can_be_built():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the kit is for Linux, and its rehearsal needs a C compiler")
