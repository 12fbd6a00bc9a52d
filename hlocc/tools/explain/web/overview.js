// The first view: totals, the roofline, the memory timeline, and the costliest boundaries.

const PLOT = { width: 560, height: 300, left: 58, right: 548, top: 22, bottom: 262 };

function overview(report, { selected }) {
  const { summary, memory } = report;
  const stats = {
    "time (cost model)": time(summary.cost_model_us),
    "launches / kernels": `${count(summary.launches)} / ${count(summary.distinct_kernels)}`,
    "memory traffic": bytes(summary.traffic_bytes),
    communicated: summary.communicated_bytes && bytes(summary.communicated_bytes),
    "flops in products": metric(summary.flops),
    "peak memory": bytes(memory.peak_bytes),
  };
  const stat = ([name, value]) => value && html("div.card.stat", {}, html("span.faint", {}, name), html("b", {}, value));
  const openMemory = (step) => (location.hash = address("memory", memory.steps[step].name));
  return [
    report.hint && html("p.hint", {}, report.hint),
    html("div.row.stats", {}, Object.entries(stats).map(stat)),
    html(
      "div.row",
      {},
      html("section.card", {}, heading("Roofline", "a circle's area is its share of the time"), roofline(report, selected)),
      html("section.card", {}, heading("Live memory"), timeline(memory, PLOT, memory.peak_step, openMemory)),
    ),
    html("section.card.fill", {}, heading("Not fused", "most to gain first"), allReasons(report)),
  ];
}

/** Products count their flops, and other kernels the scalar instructions that the cost model expects. */
function roofline(report, selected) {
  const { target } = report;
  const work = (launch) => launch.flops || launch.scalar_instructions;
  const plotted = report.launches.filter((launch) => work(launch) && launch.traffic_bytes);
  const points = [...grouped(plotted, workOf).values()].map((group) => ({
    group,
    x: Math.log10(work(group[0]) / group[0].traffic_bytes),
    y: Math.log10((work(group[0]) / group[0].us) * 1e6),
    us: sum(group, totalTime),
  }));
  points.sort((a, b) => b.us - a.us);
  const slope = Math.log10(target.bytes_per_us * 1e6);
  const roofs = { "tensor cores": target.tensor_flops_per_us * 1e6, "f32 units": target.scalar_flops_per_us * 1e6 };
  const y1 = Math.log10(roofs["tensor cores"]) + 0.5;
  const y0 = Math.floor(Math.min(y1 - 4, ...points.map((point) => point.y)));
  const x0 = Math.floor(Math.min(-1, ...points.map((point) => point.x)));
  const x1 = Math.ceil(Math.max(4, ...points.map((point) => point.x)));
  const x = (value) => PLOT.left + ((value - x0) / (x1 - x0)) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - y0) / (y1 - y0)) * (PLOT.bottom - PLOT.top);
  const powers = (low, high) => Array.from({ length: Math.floor(high - low) + 1 }, (_, i) => low + i);

  const roof = ([name, rate]) => {
    const [top, start] = [Math.log10(rate), Math.max(x0, y0 - slope)];
    return [
      svg("path.roof", { d: `M${x(start)},${y(start + slope)} L${x(top - slope)},${y(top)} H${PLOT.right}` }),
      svg("text", { x: PLOT.right, y: y(top) - 6, "text-anchor": "end" }, `${name}, ${metric(rate)}/s`),
    ];
  };
  const circle = ({ group, x: intensity, y: rate, us }) => {
    const [launch, share] = [group[0], us / report.summary.cost_model_us];
    const tip = `${launch.name} (${launch.kind})\n${group.length} × ${time(launch.us)}, bound by ${launch.bound}`;
    return svg(
      "a",
      { href: address("graph", launch.name), tip, tabindex: -1, "aria-current": group.some(({ name }) => name === selected) },
      svg("circle", { cx: x(intensity), cy: y(rate), r: Math.max(22 * Math.sqrt(share), 2.5), tone: launch.bound }),
    );
  };
  const shares = [...grouped(report.launches, (launch) => launch.bound)].map(([bound, all]) => [bound, sum(all, totalTime)]);
  const share = ([bound, us]) => chip(bound, `${bound} ${percent(us, report.summary.cost_model_us)}`);
  return [
    svg(
      "svg.plot.roofline",
      { viewBox: `0 0 ${PLOT.width} ${PLOT.height}` },
      axes(PLOT, {
        xTicks: powers(x0, x1).map((power) => [x(power), metric(10 ** power)]),
        yTicks: powers(y0, y1).map((power) => [y(power), `${metric(10 ** power)}/s`]),
        caption: "operations per byte",
      }),
      Object.entries(roofs).map(roof),
      points.map(circle),
    ),
    html("div.legend", {}, shares.sort((a, b) => b[1] - a[1]).map(share)),
  ];
}

function axes({ left, right, top, bottom }, { xTicks, yTicks, caption }) {
  return svg(
    "g",
    {},
    xTicks.map(([x, label]) => [
      svg("line.grid", { x1: x, x2: x, y1: top, y2: bottom }),
      svg("text", { x, y: bottom + 15, "text-anchor": "middle" }, label),
    ]),
    yTicks.map(([y, label]) => [
      svg("line.grid", { x1: left, x2: right, y1: y, y2: y }),
      svg("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label),
    ]),
    svg("text", { x: (left + right) / 2, y: bottom + 32, "text-anchor": "middle" }, caption),
  );
}
