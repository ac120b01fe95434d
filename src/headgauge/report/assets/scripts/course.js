// Draws the chosen measure over the steps of training: the chosen head in colour, and the others in grey.
// Lengths are in the units of the picture.
const COURSE = { width: 400, height: 270, left: 46, right: 354, top: 42, bottom: 232 };
const MOST_GREY_HEADS = 200;

// Returns a head's values in a column of heads.csv, step by step. What was not measured is NaN.
function courseOf(key, head) {
  const column = data.csv[0].indexOf(key);
  const firstRow = 1 + heads.indexOf(head);
  return data.series.steps.map((_, step) => parseFloat(data.csv[firstRow + step * heads.length][column]));
}

// Returns the function that puts `values` between two places, and round ticks for them.
function axisFor(values, start, end) {
  const finite = values.filter(Number.isFinite);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const range = finite.reduce((a, b) => Math.max(a, b), -Infinity) - low || 1;
  const power = 10 ** Math.floor(Math.log10(range / 4));
  const spacing = power * [1, 2, 5, 10].find((factor) => range / (factor * power) <= 5);
  const ticks = [];
  for (let n = Math.ceil(low / spacing); n * spacing <= low + range * 1.0001; n++) ticks.push(Number((n * spacing).toPrecision(10)));
  return { at: (value) => start + ((value - low) / range) * (end - start), ticks };
}

function drawCourse() {
  const { width, height, left, right, top, bottom } = COURSE;
  const { steps } = data.series;
  const column = chosenColumn();
  const head = chosenHead();
  const [own, low, high] = [column.key, `${column.prefix}low`, `${column.prefix}high`].map((key) => courseOf(key, head));
  const others = sortedBy(column, heads).slice(0, MOST_GREY_HEADS).map((other) => [other, courseOf(column.key, other)]);
  const [intactName, intactValues] = data.series.intact[column.key];
  const intact = intactValues.map((value) => value ?? NaN);
  const x = axisFor(steps, left, right);
  const y = axisFor([...own, ...low, ...high, ...others.flatMap(([, values]) => values)], bottom, top);
  const yIntact = axisFor(intact, bottom, top);

  const points = (values, axis) => values.flatMap((value, step) => (Number.isFinite(value) ? [[x.at(steps[step]), axis.at(value)]] : []));
  const line = (className, values, axis, ...children) =>
    svgElement("polyline", { class: className, points: points(values, axis).join(" ") }, ...children);
  const text = (atX, atY, anchor, content, className = "") =>
    svgElement("text", { x: atX, y: atY, "text-anchor": anchor, class: className }, content);
  const stepText = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
  const greyLine = ([other, values]) =>
    Object.assign(line("other", values, y, svgElement("title", {}, other.name)), { onclick: () => change({ head: other.name }) });
  const dot = (value, step) => (Number.isFinite(value)
    ? [svgElement("circle", { class: "dot", cx: x.at(steps[step]), cy: y.at(value), r: 2.5 }, svgElement("title", {}, `Step ${steps[step]}: ${value}`))]
    : []);

  const hasIntact = intact.some(Number.isFinite);
  byId("course").setAttribute("viewBox", `0 0 ${width} ${height}`);
  byId("course").replaceChildren(
    text(width / 2, 14, "middle", `${column.title} of ${head.name}`, "title"),
    text(width / 2, 29, "middle", data.model.slice(-60), "minor"),
    svgElement("path", { class: "frame", d: `M${left} ${top}V${bottom}H${right}${hasIntact ? `V${top}` : ""}` }),
    ...x.ticks.filter(Number.isInteger).map((tick) => text(x.at(tick), bottom + 14, "middle", stepText.format(tick))),
    ...y.ticks.map((tick) => text(left - 5, y.at(tick) + 3, "end", tick)),
    ...yIntact.ticks.map((tick) => text(right + 5, yIntact.at(tick) + 3, "start", tick, "minor")),
    text(width / 2, height - 6, "middle", hasIntact ? `Step. Dashed, on the right: the intact model's ${intactName}` : "Step"),
    ...others.map(greyLine),
    line("intact", intact, yIntact),
    svgElement("polygon", { class: "band", points: [...points(low, y), ...points(high, y).toReversed()].join(" ") }),
    line("own", own, y),
    ...own.flatMap(dot),
  );
}

if (data.series && data.columns.length) {
  byId("course").after(saveButtons("the course", () => [byId("course"), `course-${state.measure}-${state.head}`]));
  drawsFrom(["head", "measure"], drawCourse);
}
