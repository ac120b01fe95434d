// Places the boxes of a graph in rows, so that few edges cross or pass behind a box.
// Lengths are in pixels.
const BOX_WIDTH = 88;
const COLUMN_WIDTH = BOX_WIDTH + 8;
const ROW_GAP = 26;
// What the search pays, where two edges that cross cost 1.
const COST_OF_PASSING_BEHIND = 3;
const COST_OF_A_COLUMN_ASIDE = 0.15;
const MOST_ROUNDS = 8;

// Gives each of `parts`, which have a name, a depth and a height, its x and y.
function layOut(parts, links, freeWidth) {
  const nodes = new Map(parts.map((part) => [part.name, { ...part, ends: [] }]));
  const lines = links.map(({ source, target }) => [nodes.get(source), nodes.get(target)]);
  for (const line of lines) for (const node of line) node.ends.push(line);
  const rows = rowsFromTop([...nodes.values()], lines);
  const nColumns = Math.max(Math.floor(freeWidth / COLUMN_WIDTH), ...rows.map((row) => row.length));
  const columns = Array.from({ length: nColumns }, (_, index) => (index + 0.5) * COLUMN_WIDTH);
  let height = 0;
  for (const row of rows) {
    const rowHeight = Math.max(...row.map((node) => node.height)) + ROW_GAP;
    const firstColumn = Math.floor((nColumns - row.length) / 2);
    row.forEach((node, index) => Object.assign(node, { x: columns[firstColumn + index], y: height + rowHeight / 2 }));
    height += rowHeight;
  }
  for (let round = 0, moved = true; moved && round < MOST_ROUNDS; round++) {
    moved = false;
    for (const row of rows) {
      for (const node of row) moved = moveIfBetter(node, row, columns, lines, rows.flat()) || moved;
    }
  }
  return { nodes, width: nColumns * COLUMN_WIDTH, height };
}

// Puts parts of like depth in one row. Neighbouring depths share it unless an edge joins them.
function rowsFromTop(nodes, lines) {
  const depths = [...new Set(nodes.map((node) => node.depth))].sort((a, b) => b - a);
  const rows = [];
  for (const depth of depths) {
    const level = nodes.filter((node) => node.depth === depth);
    const above = rows.at(-1) ?? [];
    const joined = lines.some(([source, target]) => source.depth === depth && above.includes(target));
    if (above.length && !joined && above.length + level.length <= 6) above.push(...level);
    else rows.push(level);
  }
  return rows;
}

// Tries `node` in each column, in exchange for any box that is there, and says whether it moved.
function moveIfBetter(node, row, columns, lines, nodes) {
  const start = node.x;
  for (const x of columns) {
    const movers = [node, ...row.filter((other) => other !== node && other.x === x)];
    const before = costAround(movers, lines, nodes);
    const places = movers.map((mover) => mover.x);
    movers.forEach((mover, index) => { mover.x = index ? places[0] : x; });
    if (costAround(movers, lines, nodes) > before - 1e-9) movers.forEach((mover, index) => { mover.x = places[index]; });
  }
  return node.x !== start;
}

// Adds up the costs that depend on where the `movers` are.
function costAround(movers, lines, nodes) {
  let cost = 0;
  for (const mover of movers) {
    for (const own of mover.ends) {
      cost += COST_OF_A_COLUMN_ASIDE * Math.abs(own[0].x - own[1].x) / COLUMN_WIDTH;
      for (const line of lines) cost += cross(own, line);
      for (const node of nodes) cost += COST_OF_PASSING_BEHIND * passesBehind(own, node);
    }
    for (const line of lines) cost += COST_OF_PASSING_BEHIND * passesBehind(line, mover);
  }
  return cost;
}

// A line runs upwards, from the top of its first box to the bottom of its second.
const lowEnd = ([source]) => source.y - source.height / 2;
const highEnd = ([, target]) => target.y + target.height / 2;
const xAt = (line, y) => line[0].x + (line[1].x - line[0].x) * (lowEnd(line) - y) / (lowEnd(line) - highEnd(line));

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
