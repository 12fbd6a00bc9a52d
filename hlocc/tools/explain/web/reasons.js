// Why two launches were not fused, what that costs, and what to try.

const FIRST_REASONS = 30;

/** Each quoted name leads to the launch that holds it. */
function linked(text, links) {
  const parts = text.replace(/(\d) us\b/g, "$1 µs").split(/'([\w.-]+)'/);
  return parts.map((part, i) => (i % 2 === 0 ? part : Object.hasOwn(links, part) ? link(links[part], part, part) : `'${part}'`));
}

/** The boundaries of a group are alike, and the first speaks for them. */
function reason(report, group, title) {
  const [first, gain] = [group[0], sum(group, (b) => b.gain_us)];
  const share = `${((100 * gain) / report.summary.cost_model_us).toFixed(1)}%`;
  const alike = group.length > 1 && whole(` +${group.length - 1} alike`);
  return html(
    "div.reason",
    {},
    html("p", {}, title, alike, " · ", whole(bytes(first.bytes))),
    html("p.lines", {}, linked(`'${first.array}'`, first.links), ` from ${first.producer_source}, read at ${first.consumer_source}`),
    html("p.why", {}, chip(first.cause), " ", linked(first.reason, first.links)),
    html("p.advice", {}, gain > 0 && html("b", {}, `At most ${time(gain)} (${share}) to gain. `), linked(first.advice, first.links)),
  );
}

function reasonsOf(report, name) {
  const boundaries = report.not_fused.filter((b) => b.producer === name || b.consumer === name);
  if (!boundaries.length) return html("p.faint", {}, "It has no neighbour to fuse with.");
  boundaries.sort((a, b) => b.gain_us - a.gain_us);
  const title = (b) => (b.producer === name ? ["feeds ", link(b.consumer)] : ["reads ", link(b.producer)]);
  return expandable(html("div"), boundaries, FIRST_REASONS, (b) => reason(report, [b], title(b)));
}

function allReasons(report) {
  const work = (name) => (report.byName.has(name) ? workOf(report.byName.get(name)) : name);
  const gain = (group) => sum(group, (b) => b.gain_us);
  const alike = grouped(report.not_fused, (b) => [work(b.producer), work(b.consumer), b.bytes, b.cause].join());
  const groups = [...alike.values()].sort((a, b) => gain(b) - gain(a));
  if (!groups.length) return html("p.faint", {}, "No launch reads what another wrote.");
  const title = (b) => [link(b.producer), " → ", link(b.consumer)];
  return html("div.scroll.wide", {}, expandable(html("div"), groups, FIRST_REASONS, (group) => reason(report, group, title(group[0]))));
}
