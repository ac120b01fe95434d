// Draws the map of heads in the chosen measure, and its legend.
const mapCells = [...document.querySelectorAll("#map button")];
const SHADE_OF_KEPT_HEAD = -3;

// Says how a head's cell looks. A pruning run has no measure, and shows which heads it kept.
function lookOf(head) {
  const column = chosenColumn();
  const mark = isRemoved(head) ? "×" : "";
  const shade = column ? entryOf(column.shades, head) : mark ? null : SHADE_OF_KEPT_HEAD;
  return {
    fill: shade === null ? "var(--empty)" : colour(shade),
    small: Boolean(column) && isNoisy(column, head),
    text: column ? valueText(column, head) : mark ? "removed" : "kept",
    mark,
  };
}

function paintMap() {
  for (const [index, head] of heads.entries()) {
    const { fill, small, text, mark } = lookOf(head);
    const label = `${head.name}: ${text}`;
    Object.assign(mapCells[index], { textContent: mark, title: label, ariaLabel: label });
    mapCells[index].style.background = fill;
    mapCells[index].classList.toggle("noisy", small);
  }
}

function markChosenAndFound() {
  const found = new Set(foundHeads());
  for (const [index, head] of heads.entries()) {
    const isChosen = head === chosenHead();
    Object.assign(mapCells[index], { tabIndex: isChosen ? 0 : -1, ariaPressed: String(isChosen) });
    mapCells[index].classList.toggle("not-found", !found.has(head));
  }
}

function remarksOnColours(column) {
  if (!column) return "× marks a removed head.";
  const remarks = [];
  if (column.unit) remarks.push(`Values are in ${column.unit}.`);
  if (column.logarithmic) remarks.push("The colours are logarithmic away from zero.");
  if (column.noisy.some((numbers) => numbers.length)) remarks.push("Small cells cannot be told from noise.");
  return remarks.join(" ");
}

function showLegend() {
  const column = chosenColumn();
  if (!column) {
    byId("legend").replaceChildren(remarksOnColours(column));
    return;
  }
  byId("measure").value = column.key;
  const swatches = column.legend.map(([shade, label]) =>
    element("span", {}, element("i", { style: `background:${colour(shade)}` }), label));
  byId("legend").replaceChildren(...swatches, element("br"), `${column.meaning} ${remarksOnColours(column)}`);
  Object.assign(byId("gauge-remark"), {
    hidden: !column.gaugeRemark,
    className: column.canMislead ? "warning" : "safe",
    textContent: `${column.canMislead ? "⚠" : "✓"} ${column.gaugeRemark}`,
  });
}

function mapPicture() {
  const column = chosenColumn();
  const nHeads = Math.max(...data.layers.map((layer) => layer.nHeads));
  const picture = gridPicture({
    title: column ? titleWithWarning(column) : "Heads kept and removed",
    rowLabels: data.layers.map((layer) => layer.name),
    columnLabels: Array.from({ length: nHeads }, (_, number) => String(number)),
    cells: data.layers.map((layer) => heads.filter((head) => head.layer === layer).map(lookOf)),
    legend: column?.legend,
    remark: remarksOnColours(column),
  });
  return [picture, `map-${column?.key ?? "kept"}`];
}

function moveWithArrowKey(event) {
  const offsets = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!offsets || event.altKey) return; // With Alt, the browser goes back or forward.
  const [layerOffset, numberOffset] = offsets;
  const layer = data.layers[chosenHead().layerIndex + layerOffset];
  if (!layer) return;
  const number = Math.max(0, Math.min(chosenHead().number + numberOffset, layer.nHeads - 1));
  event.preventDefault();
  change({ head: `${layer.name}H${number}` });
  mapCells[heads.indexOf(chosenHead())].focus();
}

// Sizes the cells, in pixels, so that the map fits the window's width and ends on the first screen.
function fitMap() {
  const map = byId("map");
  map.classList.remove("dense");
  const freeWidth = map.parentElement.clientWidth - map.rows[1].cells[0].offsetWidth;
  const widthPerHead = Math.floor(freeWidth / Math.max(...data.layers.map((layer) => layer.nHeads))) - 1;
  const cellWidth = Math.max(9, Math.min(widthPerHead, data.layers.length > 24 ? 24 : 46));
  const mapTop = map.getBoundingClientRect().top + scrollY;
  // A map that starts below the first screen has a screen to itself.
  const freeHeight = mapTop > innerHeight ? innerHeight - 200 : Math.max(innerHeight - mapTop - 60, innerHeight / 4);
  const cellHeight = Math.max(7, Math.min(cellWidth, 34, Math.floor(freeHeight / map.rows.length) - 1));
  map.style.setProperty("--cell", `${cellWidth}px`);
  map.style.setProperty("--row", `${cellHeight}px`);
  map.classList.toggle("dense", Math.min(cellWidth, cellHeight) < 18);
}

if (mapCells.length) {
  for (const [index, head] of heads.entries()) mapCells[index].onclick = () => change({ head: head.name });
  byId("map").onkeydown = moveWithArrowKey;
  byId("map-notes").append(saveButtons("the map", mapPicture));
  if (data.columns.length) byId("measure").onchange = (event) => change({ measure: event.target.value });
  addEventListener("resize", fitMap);
  drawsFrom([], fitMap);
  drawsFrom(["measure"], paintMap);
  drawsFrom(["measure"], showLegend);
  drawsFrom(["head", "find"], markChosenAndFound);
}
