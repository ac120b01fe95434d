// Draws the map of heads, the panel of the chosen head, and the table of all numbers.
// `data` comes from page_data.py. Its tables are indexed [layer][head].
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const mapCells = document.querySelectorAll("#map button");
const N_FIRST_ROWS = 20;
const SHADE_OF_KEPT_HEAD = -3;

// Every head, in the order of the map's cells.
const heads = [];
for (const [layerIndex, layer] of data.layers.entries()) {
  for (let number = 0; number < layer.nHeads; number++) {
    heads.push({ layerIndex, number, layer, name: `${layer.name}H${number}`, cell: mapCells[heads.length] });
  }
}
let chosenHead = null;

// Creates an element. Text is only ever appended as text, so no name or token can become markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const entryOf = (table, head) => table[head.layerIndex][head.number];
const valueText = (column, head) => entryOf(column.texts, head)[0];
const colour = (shade) => data.colours[shade + (data.colours.length - 1) / 2];
const isNoisy = (column, head) => column.noisy[head.layerIndex].includes(head.number);
const isRemoved = (head) => head.layer.removed.includes(head.number) || data.pruned.includes(head.name);
const titleWithWarning = (column) => (column.movedBy.length ? `${column.title}\u00a0⚠` : column.title);

// The map

function paintCell(head, shade, text, isNoise) {
  const label = `${head.name}: ${text}`;
  head.cell.style.background = shade === null ? "" : colour(shade);
  head.cell.classList.toggle("noisy", isNoise);
  head.cell.textContent = isRemoved(head) ? "×" : "";
  head.cell.title = label;
  head.cell.ariaLabel = label;
}

// Paints the map of a pruning run, which has no measure of each head.
function paintKeptAndRemoved() {
  for (const head of heads) {
    if (isRemoved(head)) paintCell(head, null, "removed", false);
    else paintCell(head, SHADE_OF_KEPT_HEAD, "kept", false);
  }
  byId("legend").replaceChildren("× marks a removed head.");
}

function paintMeasure(column) {
  for (const head of heads) {
    paintCell(head, entryOf(column.shades, head), valueText(column, head), isNoisy(column, head));
  }
  byId("warning").hidden = !column.movedBy.length;
  byId("warning").textContent =
    `⚠ The ${column.movedBy.join(" or ")} gauge, a change of weights that keeps the model's function, moves this measure.`;
  showLegend(column);
}

function showLegend(column) {
  const swatches = column.legend.map(([shade, value]) =>
    element("span", {}, element("i", { style: `background:${colour(shade)}` }), Number(value.toPrecision(2))));
  const remarks = [column.meaning];
  if (column.unit) remarks.push(`Values are in ${column.unit}.`);
  if (column.logarithmic) remarks.push("The colours are logarithmic away from zero.");
  if (column.noisy.some((numbers) => numbers.length)) remarks.push("Small pale cells cannot be told from noise.");
  byId("legend").replaceChildren(...swatches, element("br"), remarks.join(" "));
}

function moveWithArrowKey(event) {
  const offsets = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!offsets) return;
  const [layerOffset, numberOffset] = offsets;
  const layer = data.layers[chosenHead.layerIndex + layerOffset];
  if (!layer) return;
  const number = Math.max(0, Math.min(chosenHead.number + numberOffset, layer.nHeads - 1));
  event.preventDefault();
  chooseHead(heads.find((head) => head.layer === layer && head.number === number));
  chosenHead.cell.focus();
}

// Sizes the cells, in pixels, so that the map fits the window's width and ends on the first screen.
function fitMap() {
  const map = byId("map");
  map.classList.remove("dense");
  const freeWidth = map.parentElement.clientWidth - map.rows[1].cells[0].offsetWidth;
  const widthPerHead = Math.floor(freeWidth / Math.max(...data.layers.map((layer) => layer.nHeads))) - 1;
  const cellWidth = Math.max(9, Math.min(widthPerHead, data.layers.length > 24 ? 24 : 46));
  const mapTop = map.getBoundingClientRect().top + scrollY;
  const freeHeight = Math.max(innerHeight - mapTop - 75, innerHeight / 4);
  const cellHeight = Math.max(7, Math.min(cellWidth, 34, Math.floor(freeHeight / map.rows.length) - 1));
  map.style.setProperty("--cell", `${cellWidth}px`);
  map.style.setProperty("--row", `${cellHeight}px`);
  map.classList.toggle("dense", Math.min(cellWidth, cellHeight) < 18);
}

// The panel

function chooseHead(head) {
  if (chosenHead) Object.assign(chosenHead.cell, { tabIndex: -1, ariaPressed: "false" });
  chosenHead = head;
  Object.assign(head.cell, { tabIndex: 0, ariaPressed: "true" });
  const measuredColumns = data.columns.filter((column) => entryOf(column.values, head) !== null);
  byId("panel").replaceChildren(
    element("h3", {}, head.name),
    element("p", {}, factsAbout(head).join(" ")),
    ...attentionPattern(head),
    ...nextSteps(head),
    element("table", {}, ...measuredColumns.map((column) => measureRow(column, head))),
  );
}

function factsAbout(head) {
  const roleList = (roles) => roles.join(", ").replaceAll("_", " ");
  const facts = [];
  if (isRemoved(head)) facts.push("Pruning removed this head.");
  else if (data.pruned.length) facts.push("Pruning kept this head.");
  if (data.roles[head.name]) facts.push(`Roles: ${roleList(data.roles[head.name])}.`);
  if (data.partialRoles[head.name]) facts.push(`Partly formed roles: ${roleList(data.partialRoles[head.name])}.`);
  if (data.nearest[head.name]) facts.push(`This head attends most like ${data.nearest[head.name]}.`);
  if (data.matches[head.name]) facts.push(`Its match in the other model is ${data.matches[head.name]}.`);
  const nExamples = data.nExamples && entryOf(data.nExamples, head);
  if (nExamples) facts.push(`Its damage is the mean over ${nExamples} ${nExamples === 1 ? "example" : "examples"}.`);
  return facts;
}

// Returns the head's attention on one input, as a table and its caption, or nothing if none is stored.
function attentionPattern(head) {
  const example = data.patterns[head.layer.name];
  if (!example || isRemoved(head)) return [];
  const label = (text, scope) => element("th", { scope }, text.slice(0, 12));
  const cell = (percent) =>
    element("td", { title: percent / 100, style: `background:rgba(5,48,97,${0.04 + percent / 100})` });
  const rows = example.weights[head.number].map((percentages, index) =>
    element("tr", {}, label(example.rows[index] ?? "", "row"), ...percentages.map(cell)));
  const columnLabels = element("tr", {}, element("th"), ...example.columns.map((text) => label(text, "col")));
  return [
    element("table", { className: "pattern", ariaLabel: "Attention pattern" }, ...rows, columnLabels),
    element("p", { className: "muted" }, example.caption),
  ];
}

// Returns links to the head's passages and its place in the circuit, or else the commands that find them.
function nextSteps(head) {
  if (isRemoved(head)) return [];
  const link = (href, text, onclick = null) => element("p", {}, element("a", { href, onclick }, text));
  const command = (purpose, line) =>
    element("p", {}, `${purpose}: `, element("code", {}, line.replace(" HEAD", ` ${head.name}`)));
  const showInCircuit = (event) => {
    event.preventDefault();
    focusNode(head.name);
  };
  const paragraphs = [];
  if (data.explained.includes(head.name)) {
    paragraphs.push(link(`#passages-${head.name}`, "The passages where this head matters"));
  } else if (data.commands.explain) {
    paragraphs.push(command("To see where this head matters", data.commands.explain));
  }
  if (data.edges.some(([source, target]) => source === head.name || target === head.name)) {
    paragraphs.push(link("#circuit", "This head's place in the circuit", showInCircuit));
  } else if (!byId("circuit") && data.commands.trace) {
    paragraphs.push(command("To see which heads feed which", data.commands.trace));
  }
  return paragraphs;
}

function measureRow(column, head) {
  const [value, ...intervalEnds] = entryOf(column.texts, head);
  const valueCell = element("td", {}, value);
  if (intervalEnds.length) valueCell.append(element("small", {}, `95%: ${intervalEnds.join(" to ")}`));
  if (column.nExact) valueCell.append(element("small", {}, `Exact on ${entryOf(column.nExact, head)} examples`));
  const titleCell = element("td", { title: column.meaning }, titleWithWarning(column));
  return element("tr", { className: isNoisy(column, head) ? "muted" : "" }, titleCell, valueCell);
}

// The table of all numbers

const tableView = { sortColumn: data.columns[0], isDescending: true, nRows: N_FIRST_ROWS };

// Returns the heads in the order of the table. Those with no value come last in either direction.
function sortedHeads() {
  const sortKey = (head) => {
    const value = entryOf(tableView.sortColumn.values, head);
    if (value === null) return Infinity;
    return tableView.isDescending ? -value : value;
  };
  // Two missing values give Infinity - Infinity, which is NaN, and count as equal.
  return [...heads].sort((first, second) => sortKey(first) - sortKey(second) || 0);
}

function sortableHeading(column, index) {
  const isSortColumn = column === tableView.sortColumn;
  const onclick = () => {
    tableView.isDescending = isSortColumn ? !tableView.isDescending : true;
    tableView.sortColumn = column;
    drawTable();
    byId("all").querySelectorAll("th button")[index].focus();
  };
  const direction = tableView.isDescending ? "descending" : "ascending";
  const button = element("button", { onclick }, titleWithWarning(column));
  return element("th", { scope: "col", ariaSort: isSortColumn ? direction : "none" }, button);
}

function tableRow(head) {
  const onclick = () => {
    chooseHead(head);
    head.cell.focus();
  };
  const valueCells = data.columns.map((column) =>
    element("td", { className: isNoisy(column, head) ? "muted" : "" }, valueText(column, head)));
  return element("tr", {}, element("td", {}, element("button", { onclick }, head.name)), ...valueCells);
}

function drawTable() {
  const headings = element("tr", {}, element("th", {}, "Head"), ...data.columns.map(sortableHeading));
  byId("all").replaceChildren(headings, ...sortedHeads().slice(0, tableView.nRows).map(tableRow));
  byId("more").hidden = tableView.nRows >= heads.length;
}

// Starting up

if (mapCells.length) {
  for (const head of heads) head.cell.onclick = () => chooseHead(head);
  byId("map").onkeydown = moveWithArrowKey;
  addEventListener("resize", fitMap);
  fitMap();
  if (data.columns.length) {
    paintMeasure(data.columns[0]);
    chooseHead(sortedHeads()[0]);
  } else {
    paintKeptAndRemoved();
    chooseHead(heads[0]);
  }
}
if (data.columns.length) {
  byId("measure").onchange = (event) => paintMeasure(data.columns[event.target.value]);
  byId("more").onclick = () => {
    tableView.nRows = Infinity;
    drawTable();
  };
  drawTable();
}
if (data.explained.length) {
  byId("colouring").onchange = (event) => {
    byId("passages").className = event.target.value;
  };
}
