// Places the boxes of a graph in rows, so that few edges cross or pass behind a box.
// Lengths are in pixels.
const BOX_WIDTH = 88;
const COLUMN_WIDTH = BOX_WIDTH + 8;
const ROW_GAP = 26;
const N_SPARE_COLUMNS = 2; // Through which edges can pass the fullest row.
// What the search pays for an edge of weight 1. Two edges that cross cost the product of their weights.
const COST_OF_PASSING_BEHIND = 12;
const COST_OF_A_COLUMN_ASIDE = 1;
const FIRST_ALLOWED_COST = 40;
const TRIES_FOR_EACH_BOX = 400;

// Gives each of `parts`, which have a name, a depth and a height, its x and y. A link has a
// source, a target and a weight.
function layOut(parts, links, freeWidth) {
  const nodes = new Map(parts.map((part) => [part.name, { ...part, ends: [] }]));
  const lines = links.map(({ source, target, weight }) => ({ source: nodes.get(source), target: nodes.get(target), weight }));
  for (const line of lines) for (const node of [line.source, line.target]) node.ends.push(line);
  const rows = rowsFromTop([...nodes.values()], lines);
  const nColumns = Math.max(Math.floor(freeWidth / COLUMN_WIDTH), ...rows.map((row) => row.length + N_SPARE_COLUMNS));
  const columns = Array.from({ length: nColumns }, (_, index) => (index + 0.5) * COLUMN_WIDTH);
  let height = 0;
  for (const row of rows) {
    const rowHeight = Math.max(...row.map((node) => node.height)) + ROW_GAP;
    const firstColumn = Math.floor((nColumns - row.length) / 2);
    row.forEach((node, index) => Object.assign(node, { x: columns[firstColumn + index], y: height + rowHeight / 2 }));
    height += rowHeight;
  }
  anneal(rows, columns, lines);
  return { nodes, width: nColumns * COLUMN_WIDTH, height };
}

// Puts parts of like depth in one row. Neighbouring depths share it unless an edge joins them.
function rowsFromTop(nodes, lines) {
  const depths = [...new Set(nodes.map((node) => node.depth))].sort((a, b) => b - a);
  const rows = [];
  for (const depth of depths) {
    const level = nodes.filter((node) => node.depth === depth);
    const above = rows.at(-1) ?? [];
    const joined = lines.some(({ source, target }) => source.depth === depth && above.includes(target));
    if (above.length && !joined && above.length + level.length <= 6) above.push(...level);
    else rows.push(level);
  }
  return rows;
}

// Moves boxes to other columns, in exchange for any box that is there. Early moves may make things
// a little worse, so that the search does not end at the first layout that no one move improves.
function anneal(rows, columns, lines) {
  const nodes = rows.flat();
  let seed = 1;
  const random = () => (seed = seed * 48271 % 2147483647) / 2147483647; // The same on every visit.
  const pick = (items) => items[Math.floor(random() * items.length)];
  const nTries = TRIES_FOR_EACH_BOX * nodes.length;
  for (let done = 0; done < nTries; done++) {
    const node = pick(nodes);
    const [from, to] = [node.x, pick(columns)];
    const movers = nodes.filter(({ x, y }) => y === node.y && (x === from || x === to));
    const exchange = () => movers.forEach((mover) => { mover.x = from + to - mover.x; });
    const before = costAround(movers, lines, nodes);
    exchange();
    const allowed = FIRST_ALLOWED_COST * (1 - done / nTries) ** 3 * random();
    if (costAround(movers, lines, nodes) > before + allowed) exchange();
  }
}

// Adds up the costs that depend on where the `movers` are.
function costAround(movers, lines, nodes) {
  let cost = 0;
  for (const mover of movers) {
    for (const own of mover.ends) {
      cost += own.weight * COST_OF_A_COLUMN_ASIDE * Math.abs(own.source.x - own.target.x) / COLUMN_WIDTH;
      for (const line of lines) cost += own.weight * line.weight * cross(own, line);
      for (const node of nodes) cost += own.weight * COST_OF_PASSING_BEHIND * passesBehind(own, node);
    }
    for (const line of lines) cost += line.weight * COST_OF_PASSING_BEHIND * passesBehind(line, mover);
  }
  return cost;
}

// A line runs upwards, from the top of its first box to the bottom of its second.
const lowEnd = ({ source }) => source.y - source.height / 2;
const highEnd = ({ target }) => target.y + target.height / 2;
const xAt = (line, y) => line.source.x + (line.target.x - line.source.x) * (lowEnd(line) - y) / (lowEnd(line) - highEnd(line));

function cross(first, second) {
  const low = Math.min(lowEnd(first), lowEnd(second));
  const high = Math.max(highEnd(first), highEnd(second));
  return high < low && (xAt(first, low) - xAt(second, low)) * (xAt(first, high) - xAt(second, high)) < -1e-6;
}

function passesBehind(line, node) {
  if (node.y >= lowEnd(line) || node.y <= highEnd(line)) return false;
  const [first, second] = [xAt(line, node.y - node.height / 2), xAt(line, node.y + node.height / 2)];
  return Math.min(first, second) < node.x + BOX_WIDTH / 2 && Math.max(first, second) > node.x - BOX_WIDTH / 2;
}
