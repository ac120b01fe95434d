// Keeps the view in the page's address, after the #. Controls only call `change`, and every part of
// the page is drawn from `state`. So a reload, Back or a link that was sent shows the same view.
const mainColumn = columnNamed("beyond_mean.delta") ?? data.columns[0];

// For each field: its default, and whether a text is a value that these results allow.
const oneOf = (values) => [values[0], (text) => values.includes(text)];
const anyText = ["", () => true];
const FIELDS = {
  measure: [mainColumn?.key ?? "", (text) => Boolean(columnNamed(text))],
  head: [data.explained[0] ?? (mainColumn ? sortedBy(mainColumn, heads) : heads)[0]?.name, (text) => headsByName.has(text)],
  find: anyText,
  sort: ["", (text) => Boolean(columnNamed(text))], // By default the table follows the measure.
  order: oneOf(["descending", "ascending"]),
  rows: oneOf(["first", "all"]),
  edges: oneOf([data.circuit.firstSize, ...data.circuit.sizes.map(([size]) => size)].map(String)),
  small: oneOf(["folded", "drawn"]), // The circuit's small edges.
  node: anyText,
  tokens: oneOf(["damage", "attention"]),
  theme: oneOf(["system", "light", "dark"]),
  toggled: anyText, // The ids of the parts that the reader has opened or closed.
  at: anyText, // The id of the part that the address leads to.
};

const state = {};
const chosenHead = () => headsByName.get(state.head);
const chosenColumn = () => columnNamed(state.measure);
const drawers = [];

// Has `draw` called at the start, and whenever one of the state's `fields` has changed.
function drawsFrom(fields, draw) {
  drawers.push({ fields, draw, drawn: null });
}

function drawAll() {
  for (const drawer of drawers) {
    const wanted = JSON.stringify(drawer.fields.map((field) => state[field]));
    if (wanted === drawer.drawn) continue;
    drawer.drawn = wanted;
    drawer.draw();
  }
}

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const [field, [byDefault, isAllowed]] of Object.entries(FIELDS)) {
    const text = parameters.get(field);
    state[field] = text !== null && isAllowed(text) ? text : byDefault;
  }
  // A browser may have put old values back into the controls, so all is drawn again.
  for (const drawer of drawers) drawer.drawn = null;
  drawAll();
}

function address() {
  const changed = Object.entries(state).filter(([field, value]) => value !== FIELDS[field][0]);
  return `${location.href.split("#")[0]}#${new URLSearchParams(changed)}`;
}

function change(fields) {
  Object.assign(state, { at: "" }, fields);
  drawAll();
  history.replaceState(null, "", address());
}

// Opens the part with this id and scrolls to it. Back returns to where the reader was.
function goTo(id, fields = {}) {
  history.pushState(null, "", address());
  change({ ...fields, at: id, toggled: toggledWith(byId(id), true) });
  scrollToPart();
}

function scrollToPart() {
  const part = byId(state.at);
  part?.scrollIntoView();
  part?.focus({ preventScroll: true });
}

// Returns the field `toggled`, with `part` open or closed. A part that cannot be closed changes nothing.
function toggledWith(part, isOpen) {
  const others = state.toggled.split(".").filter((id) => id && id !== part.id);
  const differs = part.tagName === "DETAILS" && isOpen !== ("open" in part.dataset);
  return [...others, ...(differs ? [part.id] : [])].join(".");
}
