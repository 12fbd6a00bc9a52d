// The neighbourhood of one launch, with each fusion as a group. Only what is drawn is laid out.

// A unit is a launch, a loop or an input, and a node is an instruction.
const MOST_NEIGHBOURS = 30;
const ENOUGH_UNITS = 9; // With fewer, neighbours' neighbours are drawn too.
const ENOUGH_NODES = 22; // Fusions that do not fit are drawn closed.
const MOST_NODES_SELECTED = 250;
const LETTER_WIDTH = 6.6;
const MARGIN = 30;
const LONGEST_LABEL = 30;
const KEY_STEP = 60; // Pixels.

const cut = (text, length = LONGEST_LABEL) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

let graphLoading;

async function loadGraph() {
  document.head.append(html("script", {}, await unpack("dagre")));
  const units = new Map((await unpack("graph")).map((unit, position) => [unit.name, { ...unit, position, neighbours: new Set() }]));
  for (const unit of units.values()) {
    for (const [name] of unit.nodes.flatMap((node) => node.operands)) {
      unit.neighbours.add(units.get(name));
      units.get(name).neighbours.add(unit);
    }
  }
  return units;
}

async function graphView(report, { selected, detail }) {
  const units = await (graphLoading ??= loadGraph());
  const centre = units.get(selected) ?? units.values().next().value;
  if (!centre) return [html("p.faint", {}, "The module computes nothing.")];
  const drawn = neighbourhood(centre, report);
  const all = [...units.values()].filter((unit) => unit.computation === centre.computation).length;
  const note = `${drawn.size} of the ${count(all)} launches and inputs of ${centre.computation} · drag or arrows to move, wheel or + − to zoom`;
  return [
    stepCard(report, centre.name, "graph"),
    html(
      "div.row.fill",
      {},
      html("section.card.canvas", {}, html("div", {}, drawing(layOut(drawn, report), centre, detail)), html("p.faint", {}, note)),
      html("section.card.side", {}, heading("Why not fused"), reasonsOf(report, centre.name)),
    ),
  ];
}

/** The nearest units, each with whether it is drawn open. Inputs are ends: their other readers are not near. */
function neighbourhood(centre, report) {
  const drawn = new Map([[centre, centre.nodes.length <= MOST_NODES_SELECTED]]);
  const isInput = (unit) => !report.byName.has(unit.name) && unit.nodes[0].kind === "source";
  const distance = (unit) => (isInput(unit) ? Number.MAX_VALUE : Math.abs(unit.position - centre.position));
  let nodes = centre.nodes.length;
  for (const unit of drawn.keys()) {
    if (unit !== centre && isInput(unit)) continue;
    const room = Math.max((unit === centre ? MOST_NEIGHBOURS : ENOUGH_UNITS) - drawn.size, 0);
    const next = [...unit.neighbours].filter((other) => !drawn.has(other)).sort((a, b) => distance(a) - distance(b));
    for (const other of next.slice(0, room)) {
      const isOpen = other.nodes.length === 1 || nodes + other.nodes.length <= ENOUGH_NODES;
      drawn.set(other, isOpen);
      nodes += isOpen ? other.nodes.length : 1;
    }
  }
  return drawn;
}

function layOut(drawn, report) {
  const graph = new dagre.graphlib.Graph({ compound: true });
  graph.setGraph({ nodesep: 22, edgesep: 10, ranksep: 26 });
  // dagre keeps nodes in plain objects, so a name from the module, such as `constructor`, cannot be a key.
  const numbers = new Map([...drawn.keys()].map((unit, number) => [unit.name, number]));
  const isOpen = [...drawn.values()];
  const key = (name, index) => `${numbers.get(name)}:${isOpen[numbers.get(name)] ? index : 0}`;
  const box = (unit, lines, tone, tip) => {
    const width = greatest(lines, (line) => cut(line).length) * LETTER_WIDTH + 16;
    return { unit, lines: lines.map((line) => cut(line)), tone, tip, width, height: 36 };
  };

  for (const [unit, open] of drawn) {
    const launch = report.byName.get(unit.name);
    const isGroup = open && launch?.kernels.length > 0;
    const about = launch && `${unit.name}\n${launch.kind}, ${time(launch.us)}\n${launch.source}`;
    if (isGroup) graph.setNode(unit.name + " group", { unit, isGroup, tip: about });
    if (!open) graph.setNode(key(unit.name), box(unit, [unit.name, `${unit.nodes.length} instructions`], "closed", about));
    for (const [index, node] of open ? unit.nodes.entries() : []) {
      const tip = `${node.name} = ${node.shape} ${node.op}\n${node.source}`;
      graph.setNode(key(unit.name, index), { ...box(unit, [node.name, `${node.op} ${node.shape}`], node.kind, tip), name: node.name, isInGroup: isGroup });
      if (isGroup) graph.setParent(key(unit.name, index), unit.name + " group");
    }
  }
  const reasons = new Map(report.not_fused.map((b) => [`${b.producer} ${b.consumer}`, b]));
  for (const unit of drawn.keys()) {
    for (const [index, node] of unit.nodes.entries()) {
      for (const [name, place] of node.operands.filter(([name]) => numbers.has(name))) {
        const [from, to] = [key(name, place), key(unit.name, index)];
        if (from !== to) graph.setEdge(from, to, { boundary: reasons.get(`${name} ${unit.name}`), weight: name === unit.name ? 4 : 1 });
      }
    }
  }
  dagre.layout(graph);
  return graph;
}

/** Tab stops once at each unit. `found` names an instruction of the centre to point out. */
function drawing(graph, centre, found) {
  const boxes = graph.nodes().map((key) => graph.node(key));
  const groups = boxes.filter((box) => box.isGroup);
  const isFound = (box) => box.unit === centre && found && box.name === found;
  const shape = ({ unit, name, isGroup, isInGroup, lines = [], tone, tip, x, y, width, height }) =>
    svg(
      isGroup ? "a.group" : isFound({ unit, name }) ? "a.node.found" : "a.node",
      { href: address("graph", unit.name), tone, tip, tabindex: isInGroup ? -1 : 0, "aria-label": unit.name, "aria-current": unit === centre },
      svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: isGroup ? 10 : 6 }),
      lines.map((line, i) => svg(i ? "text" : "text.title", { x, y: y - 3 + 14 * i, "text-anchor": "middle" }, line)),
    );
  const caption = ({ unit, x, y, width, height }) =>
    svg("text.title.caption", { x: x - width / 2 + 2, y: y - height / 2 - 4 }, cut(unit.name, width / LETTER_WIDTH));
  const edge = ({ points, boundary }) =>
    svg("path.edge", { d: curve(points), tone: boundary?.cause, tip: boundary && `${boundary.cause}: ${boundary.reason}` });
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  const scene = svg(
    "g",
    {},
    groups.map(shape),
    graph.edges().map((key) => edge(graph.edge(key))),
    boxes.filter((box) => !box.isGroup).map(shape),
    groups.map(caption),
  );
  const marker = svg("marker", { ...arrow, markerUnits: "userSpaceOnUse" }, svg("path", { d: "M0,0 L8,4 L0,8 z" }));
  const picture = svg("svg", { tabindex: 0, role: "group", "aria-label": "Graph" }, marker, scene);
  pannable(picture, scene, graph.graph(), boxes.find(isFound) ?? boxes.find((box) => box.unit === centre));
  return picture;
}

/** A path that rounds off the corners between the points. */
function curve([first, ...rest]) {
  const last = rest.pop();
  const bends = rest.map((point, i) => {
    const next = rest[i + 1] ? { x: (point.x + rest[i + 1].x) / 2, y: (point.y + rest[i + 1].y) / 2 } : last;
    return `Q${point.x},${point.y} ${next.x},${next.y}`;
  });
  return `M${first.x},${first.y} ${bends.join(" ")} L${last.x},${last.y}`;
}

/** Starts on the whole drawing if that can be read, and else on the focus. The pointer and the keys move and zoom it. */
function pannable(picture, scene, extent, focus) {
  let [x, y, zoom] = [0, 0, 0];
  const place = () => scene.setAttribute("transform", `translate(${x},${y}) scale(${zoom})`);
  new ResizeObserver(([{ contentRect: { width, height } }]) => {
    if (zoom || !width) return;
    const fit = Math.min(width / (extent.width + 2 * MARGIN), height / (extent.height + 2 * MARGIN), 1.2);
    zoom = Math.max(fit, 0.75);
    const offset = (room, size, at) => {
      const spare = room - size * zoom;
      return spare > MARGIN ? spare / 2 : Math.min(Math.max(room / 2 - at * zoom, spare - MARGIN), MARGIN);
    };
    const middle = Math.min(focus.y, focus.y - focus.height / 2 + (height / 2 - MARGIN) / zoom); // A tall one shows its top.
    [x, y] = [offset(width, extent.width, focus.x), offset(height, extent.height, middle)];
    place();
  }).observe(picture);

  let dragged = 0;
  picture.addEventListener("pointerdown", () => (dragged = 0));
  picture.addEventListener("dragstart", (event) => event.preventDefault());
  picture.addEventListener("click", (event) => dragged > 4 && event.preventDefault());
  picture.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
    if (!buttons) return;
    [x, y, dragged] = [x + movementX, y + movementY, dragged + Math.hypot(movementX, movementY)];
    place();
  });
  const zoomAt = (pointX, pointY, wanted) => {
    const factor = Math.min(Math.max(zoom * wanted, 0.05), 3) / zoom;
    [x, y, zoom] = [pointX + (x - pointX) * factor, pointY + (y - pointY) * factor, zoom * factor];
    place();
  };
  picture.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = picture.getBoundingClientRect();
    zoomAt(event.clientX - left, event.clientY - top, Math.exp(-event.deltaY / 500));
  });
  picture.addEventListener("keydown", (event) => {
    dragged = 0;
    const move = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey || !(move || factor)) return;
    event.preventDefault();
    if (move) [x, y] = [x + KEY_STEP * move[0], y + KEY_STEP * move[1]];
    zoomAt(picture.clientWidth / 2, picture.clientHeight / 2, factor ?? 1);
  });
  picture.addEventListener("keyup", ({ key, target }) => {
    if (key !== "Tab" || target === picture) return;
    const [box, frame] = [target.getBoundingClientRect(), picture.getBoundingClientRect()];
    const shift = (start, end, low, high) => (start < low || end > high ? Math.max((high - low - end + start) / 2, MARGIN) + low - start : 0);
    [x, y] = [x + shift(box.left, box.right, frame.left, frame.right), y + shift(box.top, box.bottom, frame.top, frame.bottom)];
    place();
  });
}
