// Draws the circuit as a graph, with the embedding at the bottom and the output at the top.
// Lengths are in pixels.
const edges = data.edges.map(([source, target, input, damage, isExact, damageText]) =>
  ({ source, target, input, damage, isExact, damageText }));
const ROW_HEIGHT = 52;
const NODE_WIDTH = 54;
const NODE_HEIGHT = 20;
const COLUMN_WIDTH = NODE_WIDTH + 6;
// Where an edge enters a head, and where that input is labelled, from the middle of the node.
const INPUT_OFFSETS = { q: -16, k: 0, v: 16 };
const INPUT_LABEL_OFFSETS = { q: -22, k: -6, v: 22 };

const touches = (edge, name) => edge.source === name || edge.target === name;

function describeEdge(edge) {
  const target = edge.input ? `${edge.target} (${edge.input})` : edge.target;
  const damage = edge.isExact ? edge.damageText : `${edge.damageText} (estimate)`;
  return `${edge.source} → ${target}: ${damage}`;
}

// Returns a part's depth and column. A block's MLP and any other mixing layer stand right of its heads.
function placeOf(name, nHeads) {
  if (name === "embed") return { depth: -1, column: nHeads / 2 };
  if (name === "output") return { depth: Infinity, column: nHeads / 2 };
  const [, block, headNumber] = name.match(/L(\d+)(?:H(\d+))?/) ?? [];
  const depth = Number(block);
  if (headNumber !== undefined) return { depth, column: Number(headNumber) };
  return { depth, column: name.endsWith("MIX") ? nHeads + 1 : nHeads };
}

// Gives each part its x and y, with a row for each block that takes part.
// If all heads of a layer fit side by side, a head keeps its column as the graph grows.
function layOut(names) {
  const nHeads = Math.max(...data.layers.map((layer) => layer.nHeads));
  const nodes = names.map((name) => ({ name, ...placeOf(name, nHeads) }));
  const depthsFromTop = [...new Set(nodes.map((node) => node.depth))].sort((a, b) => b - a);
  const rows = depthsFromTop.map((depth) =>
    nodes.filter((node) => node.depth === depth).sort((a, b) => a.column - b.column));
  const freeWidth = Math.min(byId("graph").parentElement.clientWidth, 900);
  const keepsColumns = (nHeads + 1) * COLUMN_WIDTH <= freeWidth;
  const nColumns = keepsColumns
    ? Math.max(...nodes.map((node) => node.column)) + 1
    : Math.max(...rows.map((row) => row.length));
  const width = Math.max(nColumns * COLUMN_WIDTH, freeWidth);
  for (const [rowIndex, row] of rows.entries()) {
    for (const [index, node] of row.entries()) {
      node.x = width * (keepsColumns ? (node.column + 0.5) / nColumns : (index + 0.5) / row.length);
      node.y = ROW_HEIGHT * (rowIndex + 0.5);
      if (node.name.endsWith("MLP")) node.y -= 18; // It runs after the heads of its block.
    }
  }
  return { nodes: new Map(nodes.map((node) => [node.name, node])), width, height: ROW_HEIGHT * rows.length };
}

function edgePath(edge, nodes, largestDamage, focusedName) {
  const source = nodes.get(edge.source);
  const target = nodes.get(edge.target);
  const endX = target.x + (INPUT_OFFSETS[edge.input] ?? 0);
  const endY = target.y + NODE_HEIGHT / 2;
  // An edge within one column bends aside, so that it does not run through the nodes between.
  const bend = source.x === target.x ? -Math.min(source.y - target.y - ROW_HEIGHT, 150) / 2 : 0;
  const d = `M${source.x} ${source.y - NODE_HEIGHT / 2}`
    + `C${source.x + bend} ${source.y - 32} ${endX + bend} ${endY + 26} ${endX} ${endY}`;
  const style = `stroke-width:${0.6 + 5 * Math.sqrt(Math.abs(edge.damage) / largestDamage)}`;
  const classes = ["edge"];
  if (!edge.isExact) classes.push("estimated");
  if (edge.damage < 0) classes.push("against");
  if (focusedName && !touches(edge, focusedName)) classes.push("faded");
  return svgElement("path", { class: classes.join(" "), d, style }, svgElement("title", {}, describeEdge(edge)));
}

function nodeBox({ name, x, y }, shownEdges) {
  const inputs = new Set(shownEdges.filter((edge) => edge.target === name && edge.input).map((edge) => edge.input));
  const inputLabels = [...inputs].map((input) =>
    svgElement("text", { class: "input", x: INPUT_LABEL_OFFSETS[input], y: 20 }, input));
  const box = svgElement(
    "g",
    { class: "node", role: "button", tabindex: 0, "data-node": name, "aria-pressed": name === state.node, transform: `translate(${x} ${y})` },
    svgElement("rect", { x: -NODE_WIDTH / 2, y: -NODE_HEIGHT / 2, width: NODE_WIDTH, height: NODE_HEIGHT, rx: 4 }),
    svgElement("text", { y: 4 }, name),
    ...inputLabels,
  );
  const toggleFocus = () => {
    change(name === state.node ? { node: "" } : choosing(name));
    focusKeyboardOn(name);
  };
  box.onclick = toggleFocus;
  box.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    toggleFocus();
  };
  return box;
}

function drawCircuit() {
  const stop = data.circuitSizes.findIndex(([size]) => String(size) === state.edges);
  const [size, recovery] = data.circuitSizes[stop];
  const shownEdges = edges.slice(0, size);
  const { nodes, width, height } = layOut([...new Set(shownEdges.flatMap((edge) => [edge.source, edge.target]))]);
  const focusedName = nodes.has(state.node) ? state.node : null;
  const largestDamage = Math.max(...shownEdges.map((edge) => Math.abs(edge.damage))) || 1;
  // The best-ranked edges are drawn last, so that they lie on top.
  const paths = shownEdges.toReversed().map((edge) => edgePath(edge, nodes, largestDamage, focusedName));
  const boxes = [...nodes.values()].map((node) => nodeBox(node, shownEdges));
  Object.assign(byId("graph").style, { width: `${width}px`, height: `${height}px` });
  byId("graph").setAttribute("viewBox", `0 0 ${width} ${height}`);
  byId("graph").replaceChildren(...paths, ...boxes);
  Object.assign(byId("circuit-size"), { value: stop, ariaValueText: size });
  byId("n-edges").value = size.toLocaleString("en");
  byId("recovery").value = recovery;
  byId("of-node").replaceChildren(...(focusedName ? edgeLists(focusedName, shownEdges) : []));
}

// Returns the graph for saving, under lines that say what it shows.
function circuitPicture() {
  const { width, height } = byId("graph").viewBox.baseVal;
  const lines = [
    `${data.model}: the best ${byId("n-edges").value} edges`,
    byId("recovery").value,
    "Orange edges help the task, and blue ones work against it. Dashed ones are estimated by the gradient.",
  ];
  const graph = svgElement("g", { transform: "translate(0 70)" }, ...byId("graph").cloneNode(true).childNodes);
  const texts = lines.map((line, index) => svgElement("text", { x: 8, y: 20 + 18 * index, "font-size": 12 }, line));
  return svgElement("svg", { viewBox: `0 0 ${Math.max(width, 680)} ${height + 70}` }, ...texts, graph);
}

// Returns a list of all drawn edges into a part, and one of all that leave it.
function edgeLists(name, shownEdges) {
  return [["into", "target"], ["out of", "source"]].map(([direction, end]) => {
    const listed = shownEdges.filter((edge) => edge[end] === name);
    const items = listed.map((edge) => element("li", {}, describeEdge(edge)));
    const title = element("h3", {}, `${counted(listed.length, "drawn edge")} ${direction} ${name}`);
    return element("div", {}, title, element("ol", {}, ...items));
  });
}

// Returns the fields of the state that choose the part `name`, and with it any head of that name.
const choosing = (name) => ({ node: name, ...(headsByName.has(name) && { head: name }) });

// Drawing replaces every node, so the keyboard's focus must be put back.
function focusKeyboardOn(name) {
  [...document.querySelectorAll(".node")].find((node) => node.dataset.node === name)?.focus();
}

// Goes to the graph, which grows until it holds the part `name`.
function showInCircuit(name) {
  const nEdgesNeeded = Math.max(edges.findIndex((edge) => touches(edge, name)) + 1, Number(state.edges));
  const [size] = data.circuitSizes.find(([count]) => count >= nEdgesNeeded) ?? data.circuitSizes.at(-1);
  goTo("circuit", { ...choosing(name), edges: String(size) });
  focusKeyboardOn(name);
}

if (edges.length) {
  byId("circuit-size").max = data.circuitSizes.length - 1;
  byId("circuit-size").oninput = (event) => change({ edges: String(data.circuitSizes[event.target.value][0]) });
  byId("of-node").before(saveButtons("the circuit", () => [circuitPicture(), `circuit-${state.edges}`]));
  addEventListener("resize", drawCircuit);
  drawsFrom(["edges", "node"], drawCircuit);
}
