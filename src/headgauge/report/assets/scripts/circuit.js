// Draws the circuit as a graph, with the embedding at the bottom and the output at the top.
// Lengths are in pixels.
const edges = data.circuit.edges.map(([source, target, input, damage, isExact, damageText]) =>
  ({ source, target, input, damage, isExact, damageText }));
const LINE_HEIGHT = 12;
const MOST_LETTERS = 16; // In a line of a box.
// Where an edge enters a head, from the middle of its box.
const INPUT_OFFSETS = { q: -26, k: 0, v: 26 };
const N_LARGE_EDGES = 35;
const SMALL_SHARE = 0.02; // Of the gap between prompts and counterfactuals.

const touches = (edge, name) => edge.source === name || edge.target === name;
const bySize = (a, b) => Math.abs(b.damage) - Math.abs(a.damage);
const largestDamage = Math.abs(edges.toSorted(bySize)[0]?.damage) || 1;
const strokeWidth = (edge) => 0.6 + 5 * Math.sqrt(Math.abs(edge.damage) / largestDamage);
const partsOf = (some) => [...new Set(some.flatMap((edge) => [edge.source, edge.target]))];

function describeEdge(edge) {
  const target = edge.input ? `${edge.target} (${edge.input})` : edge.target;
  const damage = edge.isExact ? edge.damageText : `${edge.damageText} (estimate)`;
  return `${edge.source} → ${target}: ${damage}`;
}

// Returns the edges that are not folded away: the largest, and those that join them to both ends.
function mainEdges(circuit) {
  const sorted = circuit.toSorted(bySize);
  const isLarge = (edge) => Math.abs(edge.damage) >= SMALL_SHARE * data.circuit.gap;
  const main = new Set(sorted.slice(0, N_LARGE_EDGES).filter(isLarge));
  const parts = new Set(["output", ...partsOf([...main])]);
  for (const name of parts) { // The loop also reaches the parts that it adds.
    for (const end of ["source", "target"]) {
      const largest = sorted.find((edge) => edge[end] === name);
      if (!largest) continue;
      main.add(largest);
      parts.add(largest.source).add(largest.target);
    }
  }
  return circuit.filter((edge) => main.has(edge));
}

// Returns a part's lines of text, and its depth. An MLP runs after the rest of its block.
function describePart(name) {
  const position = data.circuit.positions[name];
  const lines = [name, data.circuit.roles[name], position && `at ${position}`].filter(Boolean);
  const block = Number(name.match(/L(\d+)/)?.[1]) + (name.endsWith("MLP") ? 0.5 : 0);
  const depth = { embed: -1, output: Infinity }[name] ?? block;
  return { name, lines, depth, height: LINE_HEIGHT * lines.length + 7 };
}

const layouts = new Map();

// Places the parts of the edges that are `drawn`, so that the large edges are easy to follow.
function layoutOf(drawn, main) {
  const freeWidth = Math.min(byId("graph").parentElement.clientWidth, 1100);
  const key = `${state.edges} ${state.small} ${freeWidth}`;
  if (!layouts.has(key)) {
    const links = main.map((edge) => ({ ...edge, weight: strokeWidth(edge) }));
    layouts.set(key, layOut(partsOf(drawn).map(describePart), links, freeWidth));
  }
  return layouts.get(key);
}

function edgePath(edge, nodes, focusedName) {
  const source = nodes.get(edge.source);
  const target = nodes.get(edge.target);
  const endX = target.x + (INPUT_OFFSETS[edge.input] ?? 0);
  const d = `M${source.x} ${source.y - source.height / 2}L${endX} ${target.y + target.height / 2}`;
  const style = `stroke-width:${strokeWidth(edge)}`;
  const classes = ["edge"];
  if (!edge.isExact) classes.push("estimated");
  if (edge.damage < 0) classes.push("against");
  if (focusedName && !touches(edge, focusedName)) classes.push("faded");
  return svgElement("path", { class: classes.join(" "), d, style }, svgElement("title", {}, describeEdge(edge)));
}

function nodeBox({ name, lines, x, y, height }, shownEdges) {
  const inputs = new Set(shownEdges.filter((edge) => edge.target === name && edge.input).map((edge) => edge.input));
  const inputLabels = [...inputs].map((input) =>
    svgElement("text", { class: "input", x: INPUT_OFFSETS[input] - 8, y: height / 2 + 9 }, input));
  const texts = lines.map((line, index) => {
    const letters = [...line];
    const text = letters.length > MOST_LETTERS ? `${letters.slice(0, MOST_LETTERS - 1).join("")}…` : line;
    return svgElement("text", { class: index ? "label" : "name", y: LINE_HEIGHT * (index + 1) + 1 - height / 2 }, text);
  });
  const box = svgElement(
    "g",
    { class: "node", role: "button", tabindex: 0, "data-node": name, "aria-pressed": name === state.node, transform: `translate(${x} ${y})` },
    svgElement("rect", { x: -BOX_WIDTH / 2, y: -height / 2, width: BOX_WIDTH, height, rx: 4 }),
    ...texts,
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
  const stop = data.circuit.sizes.findIndex(([size]) => String(size) === state.edges);
  const [size, recovery] = data.circuit.sizes[stop];
  const circuit = edges.slice(0, size);
  const main = mainEdges(circuit);
  const unfolded = state.small === "drawn" ? circuit : main;
  const { nodes, width, height } = layoutOf(unfolded, main);
  const focusedName = nodes.has(state.node) ? state.node : null;
  const isOfFocused = (edge) => touches(edge, focusedName) && nodes.has(edge.source) && nodes.has(edge.target);
  const shownEdges = circuit.filter((edge) => unfolded.includes(edge) || isOfFocused(edge));
  // The best-ranked edges are drawn last, so that they lie on top.
  const paths = shownEdges.toReversed().map((edge) => edgePath(edge, nodes, focusedName));
  const boxes = [...nodes.values()].map((node) => nodeBox(node, shownEdges));
  Object.assign(byId("graph").style, { width: `${width}px`, height: `${height}px` });
  byId("graph").setAttribute("viewBox", `0 0 ${width} ${height}`);
  byId("graph").replaceChildren(...paths, ...boxes);
  Object.assign(byId("circuit-size"), { value: stop, ariaValueText: size });
  byId("n-edges").value = size.toLocaleString("en");
  byId("recovery").value = recovery;
  byId("folding").hidden = main.length === size;
  byId("draw-small").checked = state.small === "drawn";
  const nSmallParts = partsOf(circuit).length - partsOf(main).length;
  byId("n-small").value = counted(size - main.length, "small edge") + (nSmallParts ? ` and ${counted(nSmallParts, "further part")}` : "");
  byId("of-node").replaceChildren(...(focusedName ? edgeLists(focusedName, circuit) : []));
}

// Returns the graph for saving, under lines that say what it shows.
function circuitPicture() {
  const { width, height } = byId("graph").viewBox.baseVal;
  const lines = [
    `${data.model}: the circuit of ${byId("n-edges").value} edges, with ${byId("graph").querySelectorAll(".edge").length} of them drawn`,
    ...byId("recovery").value.split(/(?<=\.) /),
    "Orange edges help the task, and blue ones work against it. Dashed ones are estimated by the gradient.",
  ];
  const graph = svgElement("g", { transform: "translate(0 88)" }, ...byId("graph").cloneNode(true).childNodes);
  const texts = lines.map((line, index) => svgElement("text", { x: 8, y: 20 + 18 * index, "font-size": 12 }, line));
  return svgElement("svg", { viewBox: `0 0 ${Math.max(width, 680)} ${height + 88}` }, ...texts, graph);
}

// Returns a list of the circuit's edges into a part, and one of all that leave it.
function edgeLists(name, circuit) {
  return [["into", "target"], ["out of", "source"]].map(([direction, end]) => {
    const listed = circuit.filter((edge) => edge[end] === name).sort(bySize);
    const items = listed.map((edge) => element("li", {}, describeEdge(edge)));
    const title = element("h3", {}, `${counted(listed.length, "edge")} ${direction} ${name}`);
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
  const [size] = data.circuit.sizes.find(([count]) => count >= nEdgesNeeded) ?? data.circuit.sizes.at(-1);
  const isFolded = !partsOf(mainEdges(edges.slice(0, size))).includes(name);
  goTo("circuit", { ...choosing(name), edges: String(size), ...(isFolded && { small: "drawn" }) });
  focusKeyboardOn(name);
}

if (edges.length) {
  byId("circuit-size").max = data.circuit.sizes.length - 1;
  byId("circuit-size").oninput = (event) => change({ edges: String(data.circuit.sizes[event.target.value][0]) });
  byId("draw-small").onchange = (event) => change({ small: event.target.checked ? "drawn" : "folded" });
  byId("of-node").before(saveButtons("the circuit", () => [circuitPicture(), `circuit-${state.edges}`]));
  addEventListener("resize", drawCircuit);
  drawsFrom(["edges", "small", "node"], drawCircuit);
}
