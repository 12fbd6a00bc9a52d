import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.explain.chromium import CHROMIUM, QUIET, playwright

    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)
