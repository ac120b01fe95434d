// Finds heads by their name, their layer or their role. The map and the table show what is found.
const N_SUGGESTED = 12;

const rolesOf = (head) => roleWords([...(data.roles[head.name] ?? []), ...(data.partialRoles[head.name] ?? [])]);

// Returns the heads for one term: "L5H1", "5.1" or "L5", or else the start of a name or part of a role.
function headsFor(term) {
  const name = term.replace(/^(\d+)\.(\d+)$/, "l$1h$2");
  const isNamed = (text) => text.toLowerCase() === name || text.toLowerCase().endsWith(`.${name}`);
  const named = heads.filter((head) => isNamed(head.name) || isNamed(head.layer.name));
  if (named.length) return named;
  const role = term.replace(/[-_]/g, " ");
  // The heads of a role come strongest first, and then those that have only partly formed it.
  const withRole = [data.roles, data.partialRoles].flatMap((roles) =>
    Object.keys(roles).filter((holder) => roleWords(roles[holder]).includes(role)).map((holder) => headsByName.get(holder)));
  return [...heads.filter((head) => head.name.toLowerCase().startsWith(name)), ...withRole];
}

// Returns the heads that any term of the search finds, or all heads if nothing is searched for.
function foundHeads() {
  const terms = state.find.toLowerCase().split(",").map((term) => term.trim()).filter(Boolean);
  return terms.length ? [...new Set(terms.flatMap(headsFor))] : heads;
}

function chooseFound(head) {
  goTo("heads", { head: head.name });
}

function showSuggestions() {
  byId("find").value = state.find;
  const found = state.find.trim() ? foundHeads() : null;
  const suggestion = (head) => {
    const choice = button(`${head.name} ${rolesOf(head)}`.trim(), () => chooseFound(head), "link");
    // Some browsers would take the focus from the search, and so hide the button before it is clicked.
    choice.onmousedown = (event) => event.preventDefault();
    return choice;
  };
  const count = found?.length ? `${counted(found.length, "head")} found` : "No head has that name, layer or role";
  byId("suggestions").hidden = !found;
  byId("suggestions").replaceChildren(element("small", {}, count), ...(found ?? []).slice(0, N_SUGGESTED).map(suggestion));
}

if (mapCells.length) {
  byId("find").oninput = (event) => change({ find: event.target.value });
  byId("find").onkeydown = (event) => {
    const [first] = foundHeads();
    if (event.key === "Enter" && first) chooseFound(first);
  };
  drawsFrom(["find"], showSuggestions);
}
