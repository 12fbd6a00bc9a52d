// Live bytes over time, and the buffers that are live at one step.

const ROLES = ["parameter", "constant", "result", "temporary"];
const WIDE_PLOT = { width: 1120, height: 250, left: 58, right: 1108, top: 22, bottom: 212 };
const ROWS_OF_MEMORY = 200;

function memoryView(report, { name }) {
  const { memory } = report;
  const asked = memory.steps.findIndex((step) => step.name === name);
  const step = asked < 0 ? memory.peak_step : asked;
  const open = (chosen) => (location.hash = address("memory", memory.steps[chosen].name));
  const live = memory.buffers.filter((buffer) => buffer.first <= step && step <= buffer.last);
  const total = memory.steps[step].live_bytes;
  const sources = [...grouped(live, (buffer) => buffer.source)]
    .map(([source, buffers]) => [source, sum(buffers, (buffer) => buffer.bytes), buffers.length])
    .sort((a, b) => b[1] - a[1]);

  const until = (buffer) => (buffer.role !== "temporary" && buffer.last === memory.steps.length - 1 ? "the end" : link(memory.steps[buffer.last].name));
  const isWritten = (buffer) => buffer.role === "temporary" || buffer.role === "result";
  const named = (buffer) => (isWritten(buffer) ? link(memory.steps[buffer.first].name, buffer.name, buffer.name) : link(buffer.name));
  const origin = (buffer) => [html("span", { tip: buffer.op_name }, whole(buffer.source)), html("div", {}, "until ", until(buffer))];
  const bufferRow = (b) => [whole(bytes(b.bytes)), [named(b), html("div", {}, whole(b.shape))], chip(b.role), origin(b)];
  const sourceRow = ([source, size, buffers]) => [whole(bytes(size)), whole(percent(size, total)), whole(count(buffers)), whole(source)];
  const allocated = sum(Object.values(memory.allocated_bytes), (size) => size);
  const toPeak = html("a", { href: address("memory", memory.steps[memory.peak_step].name) }, "go to the peak");
  return [
    html(
      "section.card",
      {},
      heading("Live memory", [`${bytes(allocated)} allocated · click to see a step, or `, toPeak]),
      timeline(memory, innerWidth > 1100 ? WIDE_PLOT : PLOT, step, open),
    ),
    html(
      "div.row.fill",
      {},
      html(
        "section.card.buffers",
        {},
        heading(`${bytes(total)} live at ${memory.steps[step].name}`, `${count(live.length)} buffers`),
        table(["size", "buffer", "role", "source"], live, ROWS_OF_MEMORY, bufferRow),
      ),
      html(
        "section.card",
        {},
        heading("By source line"),
        table(["size", "share", "count", "source"], sources, ROWS_OF_MEMORY, sourceRow),
      ),
    ),
  ];
}

/** For each role, the bytes that it and those before it hold at each step. */
function stackedRoles(memory) {
  let below = new Array(memory.steps.length).fill(0);
  const layers = [];
  for (const role of ROLES) {
    const changes = new Array(memory.steps.length + 1).fill(0);
    for (const buffer of memory.buffers.filter((buffer) => buffer.role === role)) {
      changes[buffer.first] += buffer.bytes;
      changes[buffer.last + 1] -= buffer.bytes;
    }
    let held = 0;
    const above = below.map((base, step) => base + (held += changes[step]));
    if (changes.some(Boolean)) layers.push({ role, below, above });
    below = above;
  }
  return layers;
}

function timeline(memory, box, marked, open) {
  const steps = memory.steps.length;
  const unit = 2 ** Math.ceil(Math.log2(Math.max(memory.peak_bytes / 6, 1)));
  const ticks = Math.max(Math.ceil(memory.peak_bytes / unit), 1);
  const decade = 10 ** Math.floor(Math.log10(steps));
  const stride = Math.ceil(decade / (steps < 2 * decade ? 5 : steps < 5 * decade ? 2 : 1));
  const x = (step) => box.left + (step / steps) * (box.right - box.left);
  const y = (size) => box.bottom - (size / (ticks * unit)) * (box.bottom - box.top);
  const outline = (sizes) => sizes.flatMap((size, step) => [`${x(step)},${y(size)}`, `${x(step + 1)},${y(size)}`]);
  const area = ({ role, below, above }) =>
    svg("polygon.area", { tone: role, points: [...outline(above), ...outline(below).reverse()].join(" ") });
  const stepUnder = (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
    return Math.min(Math.max(Math.floor(((point.x - box.left) / (box.right - box.left)) * steps), 0), steps - 1);
  };
  const describe = (step) => `${bytes(memory.steps[step].live_bytes)} at ${memory.steps[step].name}`;
  const layers = stackedRoles(memory);
  const at = x(marked + 0.5);
  const anchor = ["start", "middle", "end"][Math.floor((3 * (marked + 0.5)) / steps)];
  const plot = svg(
    "svg.plot.timeline",
    {
      viewBox: `0 0 ${box.width} ${box.height}`,
      onclick: (event) => open(stepUnder(event)),
      onpointermove: (event) => (plot.dataset.tip = describe(stepUnder(event))),
    },
    axes(box, {
      xTicks: memory.steps.flatMap((_, step) => (step % stride ? [] : [[x(step + 0.5), count(step)]])),
      yTicks: Array.from({ length: ticks + 1 }, (_, i) => [y(i * unit), bytes(i * unit)]),
      caption: "launches in order, each loop body once",
    }),
    layers.map(area),
    svg("line.cursor", { x1: at, x2: at, y1: box.top - 4, y2: box.bottom }),
    svg("text.strong", { x: at, y: box.top - 9, "text-anchor": anchor }, (marked === memory.peak_step ? "peak: " : "") + describe(marked)),
  );
  return [plot, html("div.legend", {}, layers.map(({ role }) => chip(role)))];
}
