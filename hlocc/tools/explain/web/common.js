// Data, elements, numbers and lists. Strings become text nodes, never markup.

const NAMES_IN_A_CARD = 12;

const packs = new Map();

function unpack(name) {
  if (!packs.has(name)) {
    const bytes = Uint8Array.from(atob(document.getElementById(`pack-${name}`).textContent), (c) => c.charCodeAt(0));
    packs.set(name, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return packs.get(name);
}

/** `kind` is a tag and its classes: `div.card.fill`. The attribute `tip` is shown under the pointer. */
function element(namespace, kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElementNS(namespace, tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name === "tone" || name === "tip" ? `data-${name}` : name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const html = (...parts) => element("http://www.w3.org/1999/xhtml", ...parts);
const svg = (...parts) => element("http://www.w3.org/2000/svg", ...parts);

const address = (view, ...names) => `#${[view, ...names.map((name) => encodeURIComponent(name ?? ""))].join("/")}`;
const link = (name, text = name, ...found) => html("a", { href: address("graph", name, ...found) }, text);
const chip = (tone, text = tone) => html("span.chip", { tone }, text);
const whole = (text) => html("span.whole", {}, text); // A figure stays on one line with its unit.
const heading = (title, note) => html("h2", {}, title, note && html("small", {}, note));
const joined = (items, separator = ", ") => items.flatMap((item, i) => (i ? [separator, item] : [item]));

/** The first few items in the container, and after it a button that says how many there are and shows the rest. */
function expandable(container, items, limit, make) {
  container.append(...items.slice(0, limit).map(make));
  const showAll = ({ target }) => {
    for (const item of items.slice(limit)) container.append(make(item));
    target.remove();
  };
  return [container, items.length > limit && html("button", { onclick: showAll }, `Show all ${count(items.length)}`)];
}

/** Cells wrap, so that none is cut off. */
function table(columns, items, limit, cellsOf) {
  const headings = columns.map((name) => html("th", {}, name));
  const row = (item) => html("tr", {}, cellsOf(item).map((cell) => html("td", {}, cell)));
  return html("div.scroll", {}, expandable(html("table", {}, html("tr", {}, headings)), items, limit, row));
}

function scaled(amount, step, units) {
  let power = 0;
  while (amount >= step ** (power + 1) && power < units.length - 1) power++;
  const value = amount / step ** power;
  return (value < 1000 ? Number(value.toPrecision(3)) : count(Math.round(value))) + units[power];
}

const bytes = (size) => scaled(size, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const time = (us) => scaled(us, 1000, [" µs", " ms", " s"]);
const metric = (amount) => scaled(amount, 1000, ["", "k", "M", "G", "T", "P"]);
const count = (amount) => amount.toLocaleString("en");
const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const greatest = (items, amount) => items.reduce((most, item) => Math.max(most, amount(item)), 0);
const totalTime = (launch) => launch.us * launch.runs;

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

/** Launches that do the same to other arrays, as those of repeated layers do, have the same key. */
function workOf(launch) {
  return launch.kernels.map((kernel) => kernel.name).join() || [launch.kind, launch.operands, launch.results].join();
}

/** A scrolling list of links, which makes only the rows that are in sight. Tab passes it by, and arrows move in it. */
function rows(items, height, makeRow) {
  const inner = html("div", { style: `height: ${items.length * height}px` });
  const list = html("div.rows", { tabindex: 0, role: "listbox", "aria-label": "Launches" }, inner);
  let cursor = 0;
  list.redraw = () => {
    const first = Math.max(Math.floor(list.scrollTop / height) - 10, 0);
    const made = items.slice(first, first + Math.ceil(list.clientHeight / height) + 20).map(makeRow);
    for (const row of made) Object.assign(row, { role: "option", tabIndex: -1 }).style.height = `${height}px`;
    if (made[cursor - first]) made[cursor - first].id = "cursor";
    if (inner.contains(document.activeElement)) list.focus();
    inner.style.paddingTop = `${first * height}px`;
    inner.replaceChildren(...made);
  };
  const moveTo = (position) => {
    cursor = Math.min(Math.max(position, 0), items.length - 1);
    const top = cursor * height;
    const inSight = top >= list.scrollTop && top + height <= list.scrollTop + list.clientHeight;
    if (!inSight) list.scrollTop = top + (height - list.clientHeight) / 2;
    list.redraw();
  };
  list.reveal = (isWanted) => (items.some(isWanted) ? moveTo(items.findIndex(isWanted)) : list.redraw());
  list.open = () => items.length && makeRow(items[cursor]).click();
  list.setAttribute("aria-activedescendant", "cursor");
  list.addEventListener("keydown", (event) => {
    const page = Math.floor(list.clientHeight / height);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: items.length, Home: -items.length }[event.key];
    if (step) moveTo(cursor + step);
    else if (event.key === "Enter") list.open();
    else return;
    event.preventDefault();
  });
  list.addEventListener("scroll", list.redraw);
  new ResizeObserver(list.redraw).observe(list);
  return list;
}

/** The figures of a launch or a loop, above the views that are about it. */
function stepCard(report, name, view) {
  const [launch, loop] = [report.byName.get(name), report.loops.find((loop) => loop.name === name)];
  const links = (label, names) => {
    const list = expandable(html("span.links"), names, NAMES_IN_A_CARD, (other) => html("a", { href: address(view, other) }, other));
    return names.length > 0 && html("p", {}, html("span.faint", {}, label), list);
  };
  const around = report.loops.filter(({ parts }) => parts.some(({ steps }) => steps.includes(name)));
  const inside = links("Inside", around.map((loop) => loop.name));
  if (loop) {
    const about = [loop.kind, loop.trips !== null && `${count(loop.trips)} trips`, loop.source].filter(Boolean).join(" · ");
    return html("section.card.step", {}, heading(name, about), loop.parts.map(({ role, steps }) => links(`Its ${role}`, steps)), inside);
  }
  if (!launch) return null;
  const about = [launch.kind, launch.source, launch.op_name].filter(Boolean).join(" · ");
  const alike = report.alike.get(workOf(launch)).filter((other) => other !== launch);
  return html("section.card.step", {}, heading(name, about), facts(launch), links("The same work", alike.map((other) => other.name)), inside);
}

function occupancy(kernel) {
  const share = `${Math.round(100 * kernel.occupancy)}%`;
  return kernel.occupancy < 1 ? `${share}, limited by ${kernel.occupancy_limit}` : share;
}

function facts(launch) {
  const each = (text) => launch.kernels.map(text).join(", ");
  const all = {
    "estimated time": time(launch.us),
    runs: count(launch.runs),
    "bound by": chip(launch.bound),
    "tiles skipped": launch.skipping,
    "blocks × threads": each((kernel) => `${count(kernel.blocks)} × ${kernel.threads}`),
    registers: launch.kernels.some((kernel) => kernel.registers) && each((kernel) => kernel.registers),
    spilled: launch.kernels.some((kernel) => kernel.spill_bytes) && each((kernel) => bytes(kernel.spill_bytes)),
    occupancy: launch.kernels.some((kernel) => kernel.occupancy) && each(occupancy),
    "shared memory": each((kernel) => bytes(kernel.shared_bytes)),
    traffic: bytes(launch.traffic_bytes),
    communicated: launch.communicated_bytes && bytes(launch.communicated_bytes),
    flops: launch.flops && metric(launch.flops),
  };
  const fact = ([name, value]) => value && html("div", {}, html("span.faint", {}, name), html("b", {}, value));
  return html("div.facts", {}, Object.entries(all).map(fact));
}
