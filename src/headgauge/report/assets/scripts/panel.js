// Shows the chosen head: its name and its value on the map first, and then all else that is known of it.

function showChosen() {
  const head = chosenHead();
  const column = chosenColumn();
  const parts = [element("h3", {}, head.name)];
  if (column) {
    const [value, ...intervalEnds] = entryOf(column.texts, head);
    const remarks = intervalEnds.length ? [`95%: ${intervalEnds.join(" to ")}`] : [];
    if (isNoisy(column, head)) remarks.push("within noise");
    if (column.nExact) remarks.push(`exact on ${counted(entryOf(column.nExact, head), "example")}`);
    parts.push(element("p", {}, `${titleWithWarning(column)} `, element("b", {}, value), " ", element("small", {}, remarks.join(", "))));
  }
  byId("chosen").replaceChildren(...parts);
}

function showPanel() {
  const head = chosenHead();
  const measuredColumns = data.columns.filter((column) => entryOf(column.values, head) !== null);
  byId("facts").textContent = factsAbout(head).join(" ");
  byId("pattern").replaceChildren(...attentionPattern(head));
  byId("next-steps").replaceChildren(...nextSteps(head));
  byId("measures").hidden = measuredColumns.length < 2;
  byId("measures").querySelector("table").replaceChildren(...measuredColumns.map((column) => measureRow(column, head)));
}

function factsAbout(head) {
  const facts = [];
  if (isRemoved(head)) facts.push("Pruning removed this head.");
  else if (data.pruned.length) facts.push("Pruning kept this head.");
  if (data.roles[head.name]) facts.push(`Roles: ${roleWords(data.roles[head.name])}.`);
  if (data.partialRoles[head.name]) facts.push(`Partly formed roles: ${roleWords(data.partialRoles[head.name])}.`);
  if (data.nearest[head.name]) facts.push(`This head attends most like ${data.nearest[head.name]}.`);
  if (data.matches[head.name]) facts.push(`Its match in the other model is ${data.matches[head.name]}.`);
  const nExamples = data.nExamples && entryOf(data.nExamples, head);
  const nExact = columnNamed("delta")?.nExact;
  if (nExamples && nExact && entryOf(nExact, head) < nExamples) {
    facts.push(`Its damages are the gradient's estimates on ${counted(nExamples, "example")}, corrected by the exact ones.`);
  } else if (nExamples) {
    facts.push(`Its damage is the mean over ${counted(nExamples, "example")}.`);
  }
  return facts;
}

// Returns the head's attention on one input, as a table with its caption, or nothing if none is stored.
function attentionPattern(head) {
  const example = data.patterns[head.layer.name];
  if (!example || isRemoved(head)) return [];
  const shorten = (text) => text.slice(0, 12);
  const weights = example.weights[head.number];
  const label = (text, scope) => element("th", { scope }, shorten(text));
  const cell = (percent) => element("td", { title: percent / 100, style: `--share:${percent / 100}` });
  const rows = weights.map((percentages, index) =>
    element("tr", {}, label(example.rows[index] ?? "", "row"), ...percentages.map(cell)));
  const columnLabels = element("tr", {}, element("th"), ...example.columns.map((text) => label(text, "col")));
  const picture = () => gridPicture({
    title: `Attention of ${head.name}`,
    rowLabels: example.rows.map(shorten),
    columnLabels: example.columns.map(shorten),
    cells: weights.map((row) => row.map((percent) => ({ fill: "var(--attention)", opacity: 0.04 + percent / 100 }))),
    remark: example.caption,
  });
  return [
    element("table", { className: "pattern", ariaLabel: "Attention pattern" }, ...rows, columnLabels),
    element("p", { className: "muted" }, example.caption),
    saveButtons("the pattern", () => [picture(), `pattern-${head.name}`]),
  ];
}

// Returns links to the head's passages and its place in the circuit, or else the commands that find them.
function nextSteps(head) {
  if (isRemoved(head)) return [];
  const link = (text, onclick) => element("p", {}, button(text, onclick, "link"));
  const command = (purpose, line) =>
    element("p", {}, `${purpose}: `, element("code", {}, line.replace(" HEAD", ` ${head.name}`)));
  const paragraphs = [];
  if (data.explained.includes(head.name)) {
    paragraphs.push(link("The passages where this head matters", () => goTo(`passages-${head.name}`)));
  } else if (data.commands.explain) {
    paragraphs.push(command("To see where this head matters", data.commands.explain));
  }
  if (edges.some((edge) => touches(edge, head.name))) {
    paragraphs.push(link("This head's place in the circuit", () => showInCircuit(head.name)));
  } else if (!byId("circuit") && data.commands.trace) {
    paragraphs.push(command("To see which heads feed which", data.commands.trace));
  }
  return paragraphs;
}

function measureRow(column, head) {
  const [value, ...intervalEnds] = entryOf(column.texts, head);
  const valueCell = element("td", {}, value);
  if (intervalEnds.length) valueCell.append(element("small", {}, `95%: ${intervalEnds.join(" to ")}`));
  if (column.nExact) valueCell.append(element("small", {}, `Exact on ${counted(entryOf(column.nExact, head), "example")}`));
  const title = button(titleWithWarning(column), () => goTo("heads", { measure: column.key }), "link");
  const titleCell = element("td", { title: column.meaning }, title);
  return element("tr", { className: isNoisy(column, head) ? "muted" : "" }, titleCell, valueCell);
}

if (mapCells.length) {
  drawsFrom(["head", "measure"], showChosen);
  drawsFrom(["head"], showPanel);
}
