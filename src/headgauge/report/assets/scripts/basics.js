// Defines what all the other scripts use. They follow this one in a single script element.
// `data` comes from page_data.py. Its tables are indexed [layer][head].
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Every head, in the order of the map's cells and of the rows of heads.csv.
const heads = data.layers.flatMap((layer, layerIndex) =>
  Array.from({ length: layer.nHeads }, (_, number) => ({ layerIndex, number, layer, name: `${layer.name}H${number}` })));
const headsByName = new Map(heads.map((head) => [head.name, head]));
const columnNamed = (key) => data.columns.find((column) => column.key === key);

// Creates an element. Text is only ever appended as text, so no name or token can become markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const button = (text, onclick, className = "") => element("button", { type: "button", onclick, className }, text);
const entryOf = (table, head) => table[head.layerIndex][head.number];
const valueText = (column, head) => entryOf(column.texts, head)[0];
const colour = (shade) => `var(--shade-${shade + (data.colours.length - 1) / 2})`;
const isNoisy = (column, head) => column.noisy[head.layerIndex].includes(head.number);
const isRemoved = (head) => head.layer.removed.includes(head.number) || data.pruned.includes(head.name);
const titleWithWarning = (column) => (column.canMislead ? `${column.title}\u00a0⚠` : column.title);
const roleWords = (roles) => (roles ?? []).join(", ").replaceAll("_", " ");
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

// Returns `someHeads` by their value in `column`. Those with none come last in either direction.
function sortedBy(column, someHeads, isDescending = true) {
  const sortKey = (head) => {
    const value = entryOf(column.values, head);
    if (value === null) return Infinity;
    return isDescending ? -value : value;
  };
  // Two missing values give Infinity - Infinity, which is NaN, and count as equal.
  return someHeads.toSorted((first, second) => sortKey(first) - sortKey(second) || 0);
}
