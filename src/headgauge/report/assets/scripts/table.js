// Draws the table of all numbers.
const N_FIRST_ROWS = 20;

const sortColumn = () => columnNamed(state.sort) ?? chosenColumn();

function sortableHeading(column, index) {
  const isSortColumn = column === sortColumn();
  const onclick = () => {
    const turnsRound = isSortColumn && state.order === "descending";
    change({ sort: column.key, order: turnsRound ? "ascending" : "descending" });
    byId("all").querySelectorAll("th button")[index].focus();
  };
  return element("th", { scope: "col", ariaSort: isSortColumn ? state.order : "none" }, button(titleWithWarning(column), onclick, "link"));
}

function tableRow(head) {
  const name = button(head.name, () => goTo("heads", { head: head.name }), "link");
  const valueCells = data.columns.map((column) =>
    element("td", { className: isNoisy(column, head) ? "muted" : "" }, valueText(column, head)));
  return element("tr", {}, element("td", {}, name), ...valueCells);
}

function drawTable() {
  const sorted = sortedBy(sortColumn(), foundHeads(), state.order === "descending");
  const shown = state.rows === "all" ? sorted : sorted.slice(0, N_FIRST_ROWS);
  const headings = element("tr", {}, element("th", {}, "Head"), ...data.columns.map(sortableHeading));
  byId("all").replaceChildren(element("thead", {}, headings), element("tbody", {}, ...shown.map(tableRow)));
  const search = state.find.trim() ? ` for “${state.find}”` : "";
  byId("n-rows").textContent = `${shown.length} of ${counted(sorted.length, "head")}${search}.`;
  byId("more").hidden = shown.length === sorted.length;
}

if (data.columns.length) {
  byId("more").onclick = () => change({ rows: "all" });
  byId("save-table").onclick = saveTable;
  for (const gap of document.querySelectorAll("[data-ranked-by]")) {
    gap.onclick = () => goTo("numbers", { sort: gap.dataset.rankedBy, order: "descending", rows: "all", find: "" });
  }
  drawsFrom(["measure", "sort", "order", "rows", "find"], drawTable);
}
