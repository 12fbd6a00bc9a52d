"""The page, in Chromium."""

import pytest

from tests.explain.chromium import expect, go, needs_chromium, watched_page
from tests.explain.support import ALL_REDUCE, AWKWARD, LOOP, TWO_LAYERS, explain, module

VIEWS = ["Graph", "Code", "Memory", "Passes", "Overview"]

pytestmark = needs_chromium


@pytest.fixture
def report(browser, tmp_path):
    """Opens a module's page."""
    path = tmp_path / "report.html"

    def show(text, *flags):
        explain("-", "-o", path, *flags, stdin=text)
        page.goto(path.as_uri())
        page.wait_for_selector("[data-shown]")
        return page

    with watched_page(browser, path) as page:
        yield show


def test_every_view(report):
    page = report(TWO_LAYERS)
    expect(page.locator(".roofline circle")).to_have_count(2)
    expect(page.locator(".timeline .strong")).to_contain_text("peak: 1 MiB at second.fusion")

    page.locator("aside .item", has_text="first.fusion").click()
    expect(page.locator(".group")).to_have_count(2)
    expect(page.locator(".reason")).to_contain_text("feeds second.fusion · 256 KiB")
    group, inside = (
        page.locator(part).bounding_box() for part in ('.group[aria-current="true"]', ".node:has-text('tanh')")
    )
    for start, size in (("x", "width"), ("y", "height")):
        assert group[start] < inside[start] < inside[start] + inside[size] < group[start] + group[size]
    page.locator(".node", has_text="dot").last.click()
    expect(page.locator(".reason")).to_contain_text("reads first.fusion")

    go(page, "Code")
    expect(page.locator(".hlo")).to_contain_text("ROOT second = f32[256,256] dot(")
    expect(page.locator(".schedule")).to_contain_text("mma second += second.left @ second.right")
    expect(page.locator(".ptx")).to_contain_text(".entry k1_second_fusion")

    go(page, "Memory")
    expect(page.locator(".buffers h2")).to_contain_text("1 MiB live at second.fusion")
    page.locator(".timeline").click(position={"x": 120, "y": 100})
    expect(page.locator(".buffers h2")).to_contain_text("768 KiB live at first.fusion")

    go(page, "Passes")
    page.locator("main .item", has_text="fusion").click()
    expect(page.locator('.diff [data-tone="+"]', has_text="first.fused {")).to_have_count(1)


def test_metadata_stays_text(report):
    page = report(TWO_LAYERS)
    page.locator("aside .item", has_text="first.fusion").click()
    expect(page.locator("main h2").first).to_contain_text(AWKWARD)
    for view in VIEWS:
        go(page, view)
        if view in ("Code", "Passes"):
            expect(page.locator("main .code").first).to_contain_text("</script><b id=")
        assert page.locator("#injected, i").count() == 0


@pytest.mark.parametrize("text", [LOOP, ALL_REDUCE, module("ROOT t = () tuple()")], ids=["loop", "collective", "empty"])
def test_other_modules_draw(report, text):
    page = report(text)
    for view in VIEWS:
        go(page, view)
        assert page.inner_text("main") and not {"NaN", "undefined", "null"} & set(page.inner_text("body").split())


def test_a_long_program_is_drawn_a_part_at_a_time(report):
    steps = "\n".join(f"v{i + 1} = f32[64] negate(v{i})" for i in range(1500))
    page = report(module(f"v0 = f32[64] parameter(0)\n{steps}"), "--passes", "")
    page.get_by_label("Order of launches").select_option("In order")
    page.locator("aside .rows").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(page.locator("aside .item").last).to_contain_text("v1500.fusion")
    page.get_by_label("Search").fill("v750.")
    page.keyboard.press("Enter")
    expect(page.locator(".canvas")).to_contain_text("v751.fusion")
    assert page.locator("body *:not(script)").count() < 500


def test_a_loop_links_to_its_body_and_back(report):
    page = report(LOOP, "--disable-pass", "fuse-loops")
    page.get_by_label("Search").fill("loop")
    page.keyboard.press("Enter")
    expect(page.locator(".step h2")).to_contain_text("while")
    page.locator(".step p", has_text="Its body").get_by_role("link").first.click()
    expect(page.locator(".canvas")).to_contain_text("sine")
    page.locator(".step p", has_text="Inside").get_by_role("link", name="loop").click()
    expect(page.locator(".step")).to_contain_text("Its body")


def test_a_module_with_no_metadata_says_how_to_get_lines(report):
    expect(report(LOOP).locator(".hint")).to_contain_text("debug_info=True")
    assert "debug_info=True" in explain("-", stdin=LOOP).stdout
    assert "debug_info" not in explain("-", stdin=TWO_LAYERS).stdout
