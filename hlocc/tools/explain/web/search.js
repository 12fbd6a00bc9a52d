// The list at the side: the launches, and for a search also the instructions of the user's file.

const ITEM_HEIGHT = 62;

let indexLoading;

/** Gives each launch the lines of all that it computes. */
async function loadIndex(report) {
  const index = await unpack("index");
  for (const launch of report.launches) launch.lines = new Set();
  for (const { sources, launches, op } of index) {
    if (op !== "tuple") for (const name of launches) for (const line of sources) report.byName.get(name)?.lines.add(line);
  }
  return index;
}

/** Each entry is some launches that share a row, or an instruction with one of its launches. */
async function entriesFor(report, query, order) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => word.replace(/^%/, ""));
  const index = words.length ? await (indexLoading ??= loadIndex(report)) : [];
  // `model.py:6` must not find line 61.
  const has = (texts, word) => texts.some((text) => (/:\d+$/.test(word) ? text.endsWith(word) : text.includes(word)));
  const matches = (...texts) => {
    const lowered = texts.flat().map((text) => text.toLowerCase());
    return words.every((word) => has(lowered, word));
  };
  const launches = report.launches.filter((l) =>
    matches(l.name, l.kind, l.bound, l.source, l.op_name, Object.keys(l.ops), l.results, l.operands, [...(l.lines ?? [])]),
  );
  const groups = order === "longest" ? [...grouped(launches, workOf).values()] : launches.map((launch) => [launch]);
  if (order === "longest") groups.sort((a, b) => sum(b, totalTime) - sum(a, totalTime));

  // An array that the compiler made has no name in the file, but the memory view shows one.
  const written = new Set(index.map(({ name }) => name));
  const made = report.memory.buffers.filter(({ name }) => words.length && !written.has(name));
  const buffers = made.map((b) => ({ name: b.name, op: "buffer", sources: [b.source], launches: [report.memory.steps[b.first].name] }));
  const found = [...index, ...buffers].filter(({ name, sources }) => matches(name, sources));
  const isExact = ({ name }) => words.includes(name.toLowerCase());
  const withEachLaunch = (node) => (node.launches.length ? node.launches : [null]).map((holder) => ({ node, holder }));
  const withTheFirst = (node) => ({ node, holder: node.launches[0], more: node.launches.length - 1 });
  const others = found.filter((node) => !isExact(node));
  return [...found.filter(isExact).flatMap(withEachLaunch), ...groups.map((group) => ({ group })), ...others.map(withTheFirst)];
}

/** What is cut off a line that is too long is its start, so that its number stays. */
const sourceLine = (text) => html("span.faint.cut.start", {}, html("bdi", {}, text));

function launchItem(group, longest, view, selected) {
  const [launch, runs] = [group.find(({ name }) => name === selected) ?? group[0], sum(group, ({ runs }) => runs)];
  const about = `${launch.kind} · ${launch.results.join(", ")}`;
  return html(
    "a.item",
    { href: address(view, launch.name), "aria-current": launch.name === selected, tip: `${launch.name}\n${about}` },
    html("b.cut", {}, launch.name),
    whole((runs > 1 ? `${count(runs)} × ` : "") + time(launch.us)),
    html("span.faint.cut", {}, about),
    sourceLine(launch.source),
    html("span.bar", { tone: launch.bound, style: `width: ${percent(sum(group, totalTime), longest)}` }),
  );
}

function instructionItem({ node, holder, more }, view) {
  const relation = node.removed_by ? `gone after ${node.removed_by}; see` : node.op === "parameter" ? "read by" : "in";
  const where = holder ? `${relation} ${holder}` : node.removed_by ? `unused, and removed by ${node.removed_by}` : "needs no launch";
  return html(
    "a.item.found",
    { href: holder ? address(view, holder, node.name) : undefined, tip: `${node.name} ${where}\n${node.sources.join(", ")}` },
    html("b.cut", {}, node.name),
    whole(more > 0 ? `+${count(more)} more` : node.op),
    html("span.faint.cut", {}, where),
    sourceLine(node.sources[0]),
  );
}
