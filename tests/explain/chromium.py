import shutil
from contextlib import contextmanager

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is absent")


@contextmanager
def watched_page(browser, path):
    """Any error in it, or any request for another file, fails the test."""
    page, faults = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def go(page, view):
    page.get_by_role("link", name=view, exact=True).click()
    page.wait_for_selector(f'[data-shown^="#{view.lower()}"]')
