"""The page of a whole training step, as a user works with it in Chromium."""

import html
import re
from collections import Counter
from itertools import pairwise

import pytest

from hlocc.ir.metadata import source_location
from hlocc.tools.explain.units import format_time
from tests.explain.chromium import expect, go, needs_chromium, watched_page
from tests.explain.support import explain, pack
from tests.explain.train_step import train_step_text
from tests.support import graph_of

pytestmark = needs_chromium

# Whatever is wider than its box, among the parts that hold figures and line numbers.
CUT_OFF = """() => [...document.querySelectorAll("td, .stat, .facts b, .reason p, .item .whole")]
    .filter((part) => part.scrollWidth > part.clientWidth + 1 && part.clientWidth).map((part) => part.textContent)"""
SCROLLS_SIDEWAYS = "[...document.querySelectorAll('html, main, .scroll')].some((e) => e.scrollWidth > e.clientWidth)"


class Step:
    def __init__(self, path):
        text = train_step_text()
        explain("-", "-o", path, stdin=text)
        self.path, self.html, self.module = path, path.read_text(), graph_of(text)
        self.report, self.units = self.pack("report"), {unit["name"]: unit for unit in self.pack("graph")}
        self.launches = {launch["name"]: launch for launch in self.report["launches"]}
        self.instructions = [node for computation in self.module.computations for node in computation.instructions]
        self.tallest = max(self.launches, key=lambda name: min(len(self.units[name]["nodes"]), 100))

    def pack(self, name):
        return pack(self.html, name)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return Step(tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture
def visit(browser, step):
    def show(address="", width=1280, height=800):
        page.set_viewport_size({"width": width, "height": height})
        page.goto(step.path.as_uri() + address)
        page.wait_for_selector(f'[data-shown="{address}"]')
        return page

    with watched_page(browser, step.path) as page:
        yield show


def search(page, words):
    page.get_by_label("Search").fill(words)
    page.wait_for_selector(f'[data-listed="{words}"]')


def is_within(inner, outer):
    spans = (("x", "width"), ("y", "height"))
    return all(outer[a] - 1 <= inner[a] and inner[a] + inner[size] <= outer[a] + outer[size] + 1 for a, size in spans)


def test_every_instruction_that_is_used_leads_to_a_launch(step):
    index = step.pack("index")
    assert Counter(entry["name"] for entry in index) == Counter(node.name for node in step.instructions)
    unused = {node.name for c in step.module.computations for node in c.parameters if not c.users[node]}
    for entry in index:
        assert entry["name"] in unused or (entry["launches"] and set(entry["launches"]) <= set(step.launches)), entry


def test_a_search_finds_instructions_buffers_and_lines(step, visit):
    page, written = visit(), {node.name for node in step.instructions}
    buffers = [buffer["name"] for buffer in step.report["memory"]["buffers"]]
    made = [name for name in buffers if name not in written]
    lines = sorted(filter(None, {source_location(step.module, node) for node in step.instructions}))
    assert made and len(lines) > 10
    for wanted in [
        *(node.name for node in step.module.entry.instructions[::200]),
        *buffers[::200],
        made[0],
        *lines[::5],
    ]:
        search(page, wanted)
        first = page.locator("aside .item").first
        assert wanted in lines or first.locator("b").text_content() == wanted
        assert first.get_attribute("href").split("/")[1] in step.launches


def test_a_product_is_pointed_out_in_its_kernel(step, visit):
    page = visit()
    name = next(node.name for node in step.module.entry.instructions if str(node.op) == "dot")
    search(page, name)
    page.keyboard.press("Enter")
    expect(page.locator(".canvas .found .title")).to_have_text(name)
    assert is_within(page.locator(".canvas .found").bounding_box(), page.locator(".canvas").bounding_box())
    go(page, "Code")
    expect(page.locator(".hlo")).to_contain_text(f"{name} = ")


def test_an_array_has_one_name_everywhere(step):
    buffers = {buffer["name"] for buffer in step.report["memory"]["buffers"]}
    listings = {
        name: html.unescape(re.sub("<.*?>", "", "\n".join(lines)))
        for name, lines in zip(step.launches, step.pack("hlo"))
    }
    for boundary in step.report["not_fused"]:
        array = boundary["array"]
        assert array in buffers and array in [node["name"] for node in step.units[boundary["producer"]]["nodes"]]
        assert f" {array} = " in listings[boundary["producer"]]
        assert re.search(rf" {re.escape(array)} = \S+ parameter", listings[boundary["consumer"]])


def test_reasons_give_lines_gains_and_the_launches_own_times(step):
    boundaries = step.report["not_fused"]
    assert sum(".py:" in b["producer_source"] and ".py:" in b["consumer_source"] for b in boundaries) > 0.9 * len(
        boundaries
    )
    for boundary in boundaries:
        times = [step.launches[boundary[end]]["us"] for end in ("producer", "consumer")]
        assert 0 <= boundary["gain_us"] < sum(times)
        assert boundary["advice"].startswith("Try to " if boundary["gain_us"] else "Nothing is to be gained")
        assert set(re.findall(r"'([\w.-]+)'", boundary["reason"] + boundary["advice"])) <= set(boundary["links"])
        assert re.findall(r"[\d.]+ [um]s", boundary["reason"])[1:] in ([], list(map(format_time, times)))


def test_a_reason_on_the_page(step, visit):
    slower = next(b for b in step.report["not_fused"] if b["cause"] == "slower")
    page = visit(f"#graph/{slower['consumer']}")
    for button in page.locator(".side button").all():
        button.click()
    reason = page.locator(".reason", has_text=f"reads {slower['producer']} ·")
    own_time = page.locator(".facts b").first.text_content()
    for text in (
        f"and {own_time} now",
        slower["producer_source"],
        slower["consumer_source"],
        "Nothing is to be gained",
    ):
        expect(reason).to_contain_text(text)

    go(page, "Overview")
    expect(page.locator(".reason").first).to_contain_text(
        re.compile(r"At most [\d.]+ [µm]s \([\d.]+%\) to gain. Try to")
    )
    link = page.locator(".reason", has_text="refused").locator(".why a").first
    name = link.text_content()
    link.click()
    expect(page.locator(".canvas .found .title")).to_have_text(name)


def test_launches_of_one_kernel_share_a_row(step, visit):
    page = visit(height=5000)
    kernels = Counter(launch["kernels"][0]["name"] for launch in step.launches.values() if launch["kernels"])
    shown = [step.launches[name] for name in page.locator("aside .item b").all_text_contents()]
    assert sorted(launch["kernels"][0]["name"] for launch in shown if launch["kernels"]) == sorted(kernels)
    kernel, repeats = kernels.most_common(1)[0]
    row = page.locator("aside .item").nth([[k["name"] for k in launch["kernels"]] for launch in shown].index([kernel]))
    assert repeats > 1 and row.locator(".whole").text_content().startswith(f"{repeats} \N{MULTIPLICATION SIGN} ")
    row.click()
    expect(page.locator(".step .links a")).to_have_count(repeats - 1)


def test_a_table_says_where_it_stops(step, visit):
    page = visit()
    button = page.get_by_role("button", name="Show all")
    total = int(button.text_content().split()[-1])
    button.click()
    assert page.locator(".reason").count() == total > 30
    go(page, "Memory")
    for button in page.locator(".buffers button").all():
        button.click()
    assert page.locator(".buffers tr").count() == 1 + len(step.report["memory"]["at_peak"])


@pytest.mark.parametrize("width", [640, 960, 1280])
def test_nothing_is_cut_off(step, visit, width):
    for view in ("overview", "memory", "graph"):
        page = visit(f"#{view}/{step.tallest}", width)
        assert page.evaluate(CUT_OFF) == []
        assert not page.evaluate(SCROLLS_SIDEWAYS)


def test_listings_can_be_searched_and_copied_whole(step, visit):
    page = visit(f"#code/{step.tallest}")
    ptx = step.pack(f"ptx-{step.launches[step.tallest]['kernels'][0]['name']}")
    ptx = [html.unescape(re.sub("<.*?>", "", line)) for line in ptx]
    number, _ = max(enumerate(step.report["passes"]), key=lambda pair: pair[1]["added"])
    for address, card, lines in [
        (f"#code/{step.tallest}", ".ptx", ptx),
        (f"#passes//{number}", ".diff", step.pack(f"diff-{number}")),
    ]:
        visit(address)
        late = max(lines[-50:], key=len).split()[-1]
        assert len(lines) > 400 and page.evaluate("(text) => window.find(text, true, false, true)", late)
        page.locator(card).get_by_role("button", name="Copy").click()
        expect(page.locator(card).get_by_role("button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()").splitlines() == lines
        assert not any(line.endswith(" ...") for line in lines)


def test_tabs_back_and_bookmarks_keep_the_kernel(step, visit):
    first, second = list(step.launches)[3], list(step.launches)[-3]
    page = visit(f"#graph/{first}")
    for view in ("Passes", "Overview", "Memory", "Code"):
        go(page, view)
        if view == "Passes":
            page.locator("main .item").last.click()
    page.reload()
    expect(page.locator(".step h2")).to_contain_text(first)
    visit(f"#graph/{second}")
    page.go_back()
    page.wait_for_selector('[data-shown^="#code"]')
    expect(page.locator(".step h2")).to_contain_text(first)


def test_the_keyboard_alone(step, visit):
    page = visit()
    page.get_by_label("Order of launches").select_option("In order")
    page.get_by_label("Order of launches").focus()
    for key in ("Tab", "End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    start = list(step.launches)[-2]
    page.wait_for_selector(f'[data-shown="#graph/{start}"]')
    page.keyboard.press("Tab")
    assert page.locator("main :focus").count() == 1

    page.get_by_label("Graph", exact=True).focus()
    scene, places = page.locator(".canvas svg > g"), set()
    for key in ("ArrowLeft", "ArrowDown", "+", "ArrowDown"):
        page.keyboard.press(key)
        places.add(scene.get_attribute("transform"))
    assert len(places) == 4
    while (name := page.evaluate("document.activeElement.ariaLabel")) in ("Graph", start):
        page.keyboard.press("Tab")
    box, frame = (page.locator(part).bounding_box() for part in (":focus", ".canvas"))
    assert is_within(box | {"width": 1, "height": 1}, frame)
    page.keyboard.press("Enter")
    page.wait_for_selector(f'[data-shown="#graph/{name}"]')
    assert page.evaluate("document.activeElement.ariaLabel") == name


def test_panels_stack_on_a_narrow_screen(step, visit):
    for view in ("overview", "graph", "code", "memory", "passes"):
        page = visit(f"#{view}/{step.tallest}", 640)
        boxes = [card.bounding_box() for card in page.locator("aside, main section").all()]
        assert all(box["width"] > 580 for box in boxes)
        assert all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))


def test_a_tall_graph_opens_in_view(step, visit):
    page = visit(f"#graph/{step.tallest}", 960, 700)
    expect(page.locator(".canvas svg > g")).to_have_attribute("transform", re.compile("scale"))
    canvas, kernel = (page.locator(part).bounding_box() for part in (".canvas", '.group[aria-current="true"]'))
    assert kernel["height"] > canvas["height"] and is_within(canvas, {"x": 0, "y": 0, "width": 960, "height": 700})
    assert canvas["y"] <= kernel["y"] < canvas["y"] + canvas["height"] / 2
    assert any(is_within(node.bounding_box(), canvas) for node in page.locator('.node[aria-current="true"]').all())
