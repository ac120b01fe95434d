// Saves the page's pictures as SVG or PNG, and its table as CSV. Pictures are saved in the light theme.
const PICTURE_STYLES = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font-family",
  "font-size", "font-style", "font-weight", "text-anchor", "paint-order"];
const PNG_SCALE = 3;

function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name.replace(/[^\w.-]+/g, "-") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function saveTable() {
  const quoted = (cell) => (/[",\n\r]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = data.csv.map((line) => `${line.map(quoted).join(",")}\n`);
  download("heads.csv", new Blob(lines, { type: "text/csv" }));
}

// Returns a copy of `svg` that needs nothing of the page: every style is written into it.
function standalone(svg) {
  const copy = svg.cloneNode(true);
  const holder = element("div", { className: "being-saved" }, copy);
  document.body.append(holder);
  const nodes = [copy, ...copy.querySelectorAll("*")];
  const styles = nodes.map((node) => {
    const computed = getComputedStyle(node);
    return PICTURE_STYLES.map((name) => `${name}:${computed.getPropertyValue(name)}`).join(";");
  });
  // The shapes in <defs> take their colours from where they are used.
  for (const [index, node] of nodes.entries()) {
    const isMarker = node.closest("defs");
    node.setAttribute("style", isMarker ? "" : styles[index]);
    if (!isMarker && node.tagName === "image") node.style.imageRendering = "pixelated";
  }
  holder.remove();
  const { width, height } = svg.viewBox.baseVal;
  for (const [name, value] of Object.entries({ width, height })) copy.setAttribute(name, value);
  copy.prepend(svgElement("rect", { width, height, fill: "#fff" }));
  // A token may hold characters that XML does not allow.
  const text = new XMLSerializer().serializeToString(copy).toWellFormed().replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd");
  return { text, width, height };
}

async function savePicture(svg, name, format) {
  const { text, width, height } = standalone(svg);
  if (format === "svg") {
    download(`${name}.svg`, new Blob([text], { type: "image/svg+xml" }));
    return;
  }
  const image = element("img", { src: `data:image/svg+xml,${encodeURIComponent(text)}` });
  await image.decode();
  const canvas = element("canvas", { width: PNG_SCALE * width, height: PNG_SCALE * height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => download(`${name}.png`, blob));
}

// Returns the buttons that save a picture. `picture()` gives its SVG element and the name of its file.
function saveButtons(what, picture) {
  const buttons = ["png", "svg"].map((format) => {
    const saver = button(format.toUpperCase(), () => savePicture(...picture(), format));
    saver.ariaLabel = `Save ${what} as ${format.toUpperCase()}`;
    return saver;
  });
  return element("p", { className: "save" }, `Save ${what}: `, ...buttons);
}

// Draws a grid for saving. A cell has a `fill`, and may have an `opacity`, a `mark` or be `small`.
function gridPicture({ title, rowLabels, columnLabels, cells, legend = [], remark = "" }) {
  const CELL = 22;
  const textWidth = (text) => 7 * text.length;
  const text = (x, y, content, attributes = {}) =>
    svgElement("text", { x, y, "font-size": 12, fill: "var(--ink)", ...attributes }, content);
  const square = (x, y, size, { fill, opacity = 1 }) =>
    svgElement("rect", { x, y, width: size, height: size, opacity, style: `fill:${fill}` });
  const areUpright = columnLabels.every((label) => label.length <= 3);
  const left = 14 + Math.max(0, ...rowLabels.map(textWidth));
  const top = 54 + (areUpright ? 10 : Math.max(...columnLabels.map(textWidth)));
  const parts = [text(8, 20, title, { "font-size": 14, "font-weight": 600 }), text(8, 37, data.model, { fill: "var(--muted)" })];
  for (const [index, label] of columnLabels.entries()) {
    const x = left + CELL * (index + 0.5);
    parts.push(text(x, top - 5, label, areUpright ? { "text-anchor": "middle" } : { transform: `rotate(-90 ${x + 2} ${top - 7})` }));
  }
  for (const [rowIndex, row] of cells.entries()) {
    const y = top + CELL * rowIndex;
    parts.push(text(left - 6, y + 15, rowLabels[rowIndex] ?? "", { "text-anchor": "end" }));
    for (const [index, cell] of row.entries()) {
      const inset = cell.small ? 5 : 0;
      parts.push(square(left + CELL * index + inset, y + inset, CELL - 1 - 2 * inset, cell));
      if (cell.mark) parts.push(text(left + CELL * (index + 0.5), y + 15, cell.mark, { "text-anchor": "middle" }));
    }
  }
  const bottom = top + CELL * cells.length;
  let x = 8;
  for (const [shade, label] of legend) {
    parts.push(square(x, bottom + 10, 12, { fill: colour(shade) }), text(x + 15, bottom + 20, label));
    x += 24 + textWidth(label);
  }
  parts.push(text(8, bottom + (legend.length ? 40 : 20), remark, { fill: "var(--muted)" }));
  const gridRight = left + CELL * Math.max(...cells.map((row) => row.length));
  const width = 12 + Math.max(gridRight, x, 1.2 * textWidth(title), textWidth(data.model), 0.9 * textWidth(remark));
  return svgElement("svg", { viewBox: `0 0 ${Math.ceil(width)} ${bottom + 50}` }, ...parts);
}
