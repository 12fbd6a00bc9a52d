// A kernel's HLO beside its schedule and its PTX, and what each pass changed.

const LINE_HEIGHT = 18;
const LINES_IN_A_BLOCK = 200;

/** All the lines are in the page, to be searched and selected. The browser lays out only the blocks that are in sight. */
function listing(kind, title, note, lines, makeBlock, ...above) {
  const code = html("div.code", { tabindex: 0, role: "region", "aria-label": title });
  for (let first = 0; first < lines.length; first += LINES_IN_A_BLOCK) {
    const some = lines.slice(first, first + LINES_IN_A_BLOCK);
    const block = code.appendChild(makeBlock(some));
    block.style.containIntrinsicHeight = `auto ${some.length * LINE_HEIGHT}px`;
  }
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Selected: now copy it";
    }
  };
  const top = html("div.top", {}, heading(title, note), html("button", { onclick: copy }, "Copy"));
  return html(`section.card${kind}`, {}, top, above, code);
}

/** The only markup that the page takes from its data: lines that Pygments has escaped and highlighted. */
const highlighted = (lines) => Object.assign(html("pre"), { innerHTML: lines.map((line) => `<span>${line}\n</span>`).join("") });
const plain = (lines) => html("pre", {}, lines.map((line) => html("span", {}, `${line}\n`)));
const marked = (lines) => html("pre", {}, lines.map((line) => html("span", { tone: line[0] }, `${line}\n`)));

async function codeView(report, { selected }) {
  const [launch, card] = [report.byName.get(selected), stepCard(report, selected, "code")];
  if (!launch) return [card ?? html("p.faint", {}, selected ? `${selected} is no launch, so it has no code.` : "The module has no launch.")];
  const names = launch.kernels.map((kernel) => kernel.name);
  const hlo = (await unpack("hlo"))[report.launches.indexOf(launch)];
  const ptx = (await Promise.all(names.map((name) => unpack(`ptx-${name}`)))).flat();
  const noKernel = html("section.card.ptx", {}, html("p.faint", {}, `This ${launch.kind} is no kernel of hlocc's, so it has no PTX.`));
  const right = names.length ? listing(".ptx", "PTX", names.join(", "), ptx, highlighted) : noKernel;
  const steps = (await Promise.all(names.map((name) => unpack(`schedule-${name}`)))).flat();
  const schedule = names.length ? listing(".schedule", "Schedule", "", steps, plain) : null;
  return [card, html("div.row.fill", {}, listing(".hlo", "HLO", "", hlo, highlighted), schedule, right)];
}

async function passesView(report, { name: launch, detail }) {
  const changed = [...report.passes.entries()].filter(([, pass]) => pass.added || pass.removed);
  if (!changed.length) return [html("p.faint", {}, "No pass changed the module.")];
  const [number, pass] = changed.find(([number]) => String(number) === detail) ?? changed[0];
  const item = ([other, { name, added, removed, instructions }]) =>
    html(
      "a.item",
      { href: address("passes", launch, other), "aria-current": other === number, style: "padding: 5px 10px" },
      html("b", {}, name),
      html("span", {}, chip("+", `+${count(added)}`), " ", chip("-", `−${count(removed)}`)),
      html("span.faint", {}, `leaves ${count(instructions)} instructions`),
    );
  const idle = new Set(report.passes.map((pass) => pass.name).filter((name) => changed.every(([, pass]) => pass.name !== name)));
  const fired = Object.entries(pass.fired).map(([rule, times]) => chip("rule", `${rule} × ${count(times)}`));
  const lines = await unpack(`diff-${number}`);
  return [
    html(
      "div.row.fill",
      {},
      html("section.card.side", {}, heading("Passes"), changed.map(item), html("p.faint", {}, `No change: ${[...idle].join(", ")}`)),
      listing(".diff", pass.name, pass.summary, lines, marked, html("p.legend", {}, fired)),
    ),
  ];
}
