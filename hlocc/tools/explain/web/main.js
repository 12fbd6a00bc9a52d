// The tabs, and the address `#view/launch/detail`, which alone decides what is shown.

const VIEWS = { overview, graph: graphView, code: codeView, memory: memoryView, passes: passesView };

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

async function start() {
  const report = await unpack("report");
  report.byName = new Map(report.launches.map((launch) => [launch.name, launch]));
  report.alike = grouped(report.launches, workOf);
  const byId = (id) => document.getElementById(id);
  const [longest = []] = [...report.alike.values()].sort((a, b) => sum(b, totalTime) - sum(a, totalTime));
  let [view, selected, list] = ["overview", longest[0]?.name, null];

  function item(entry) {
    const opens = view === "code" || view === "memory" ? view : "graph";
    return entry.group ? launchItem(entry.group, sum(longest, totalTime), opens, selected) : instructionItem(entry, opens);
  }

  async function listLaunches() {
    const query = byId("filter").value;
    const entries = await entriesFor(report, query, byId("order").value);
    if (query !== byId("filter").value) return;
    list = rows(entries, ITEM_HEIGHT, item);
    byId("launches").replaceChildren(entries.length || !query ? list : html("p.faint", {}, "Nothing has that name or line."));
    byId("launches").dataset.listed = query;
    list.redraw();
  }

  async function show() {
    const asked = location.hash;
    const [wanted, name, detail] = asked.slice(1).split("/").map(decoded);
    view = Object.hasOwn(VIEWS, wanted) ? wanted : "overview";
    selected = name || longest[0]?.name;
    for (const tab of byId("tabs").children) {
      tab.href = address(tab.dataset.view, name);
      tab.setAttribute("aria-current", tab.dataset.view === view);
    }
    if (detail) list.redraw();
    else list.reveal(({ group }) => group?.some((launch) => launch.name === selected));
    const content = await VIEWS[view](report, { selected, name, detail });
    if (location.hash !== asked) return;
    const hadFocus = byId("view").contains(document.activeElement);
    byId("view").replaceChildren(...content.filter(Boolean));
    byId("view").dataset.shown = asked;
    byId("view").scrollTop = 0;
    if (hadFocus) (byId("view").querySelector('[aria-current="true"]') ?? byId("view")).focus({ preventScroll: true });
    byId("tip").hidden = true;
  }

  function showTip({ target, clientX, clientY }) {
    const [tip, text] = [byId("tip"), target.closest?.("[data-tip]")?.dataset.tip];
    tip.hidden = !text;
    if (!text) return;
    tip.textContent = text;
    tip.style.left = "0";
    tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
    tip.style.left = `${Math.min(clientX + 12, innerWidth - tip.offsetWidth - 4)}px`;
  }

  document.title = `${report.summary.module} · hlocc explain`;
  byId("module").textContent = report.summary.module;
  byId("arch").textContent = `${report.summary.arch} · ${count(report.summary.instructions)} instructions`;
  for (const id of ["filter", "order"]) byId(id).addEventListener("input", listLaunches);
  byId("filter").addEventListener("keydown", ({ key }) => key === "Enter" && listLaunches().then(() => list.open()));
  const tab = (other) => html("a", { "data-view": other }, other[0].toUpperCase() + other.slice(1));
  byId("tabs").append(...Object.keys(VIEWS).map(tab));
  addEventListener("pointermove", showTip);
  addEventListener("focusin", ({ target }) => {
    const { left, bottom } = target.getBoundingClientRect();
    if (target.matches(":focus-visible")) showTip({ target, clientX: left, clientY: bottom - 12 });
  });
  await listLaunches();
  addEventListener("hashchange", show);
  await show();
}

start();
