// Sets up the contents, the theme, the parts that open and the names of heads in the text, and starts.
const foldingParts = [...document.querySelectorAll("details[id]")];

function listContents() {
  const entries = [...document.querySelectorAll("[data-contents]")].map((part) =>
    button(part.dataset.contents, () => goTo(part.id), "link"));
  byId("contents").replaceChildren(...entries);
}

function applyTheme() {
  document.documentElement.dataset.theme = state.theme;
  byId("theme").value = state.theme;
}

function openParts() {
  const toggled = state.toggled.split(".");
  for (const part of foldingParts) part.open = ("open" in part.dataset) !== toggled.includes(part.id);
}

function rememberToggle({ target: part }) {
  const toggled = toggledWith(part, part.open);
  const isKnown = toggled.split(".").includes(part.id) === state.toggled.split(".").includes(part.id);
  if (!isKnown) change({ toggled });
}

// Makes each head's name within `root` a link that chooses that head.
function linkHeadNames(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  const asLink = (piece) => {
    const onclick = (event) => {
      event.preventDefault();
      goTo("heads", { head: piece });
    };
    return headsByName.has(piece) ? element("a", { href: `#head=${piece}&at=heads`, className: "link", onclick }, piece) : piece;
  };
  for (const node of nodes) {
    const pieces = node.data.split(/\b((?:[a-z]+\.)?L\d+H\d+)\b/);
    if (pieces.length > 1 && !node.parentElement.closest("a")) node.replaceWith(...pieces.map(asLink));
  }
}

function showRestOfList({ currentTarget: opener }) {
  const rest = Object.assign(opener.nextElementSibling, { hidden: false, tabIndex: -1 });
  opener.parentElement.replaceWith(rest);
  rest.focus();
}

function colourTokens() {
  byId("colouring").value = state.tokens;
  byId("passages").className = `by-${state.tokens}`;
}

listContents();
byId("theme").onchange = (event) => change({ theme: event.target.value });
drawsFrom(["theme"], applyTheme);
for (const part of foldingParts) part.ontoggle = rememberToggle;
drawsFrom(["toggled"], openParts);
for (const opener of document.querySelectorAll(".rest > button")) opener.onclick = showRestOfList;
if (mapCells.length) document.querySelectorAll("#lead, .findings dd, .listing tbody").forEach(linkHeadNames);
for (const figure of document.querySelectorAll("figure[data-chart]")) {
  figure.append(saveButtons("the chart", () => [figure.querySelector("svg"), figure.dataset.chart]));
}
if (data.explained.length) {
  byId("colouring").onchange = (event) => change({ tokens: event.target.value });
  drawsFrom(["tokens"], colourTokens);
}

addEventListener("pageshow", readAddress);
addEventListener("popstate", () => {
  readAddress();
  scrollToPart();
});
readAddress();
scrollToPart();
