// Builds only the part of the call tree that can be seen, so that the cost of drawing does not
// grow with the profile.

import { memo } from "page/memo.js";

/** @typedef {import("page/view.js").View} View */

/**
 * The stacks that share a path from the root.
 * @typedef {object} Branch
 * @property {string} name
 * @property {number} magnitude The sum of the stacks' bytes, without their signs.
 * @property {number} bytes
 * @property {number} depth
 * @property {number[]} members Those of the table.
 * @property {number} [frame] One of the frames that it stands for.
 * @property {Branch[]} [forks] What comes next, the widest first; kept once it has been needed.
 */

/**
 * A box of the graph, `value` wide. A `narrow` one stands for siblings that are too narrow to draw.
 * @typedef {Branch & {value: number, parent?: Node, children: Node[], narrow?: boolean}} Node
 */

const maxNodes = 600;
const minPixels = 5;
const trunk = memo();

/** @param {string} name @param {number} depth @param {number} [frame] @returns {Branch} */
const emptyBranch = (name, depth, frame) => ({ name, depth, frame, magnitude: 0, bytes: 0, members: [] });

/** @param {Branch} branch @param {number} member @param {View["table"]} table */
function join(branch, member, { members: { bytes } }) {
  branch.members.push(member);
  branch.magnitude += Math.abs(bytes[member]);
  branch.bytes += bytes[member];
}

/** A stack's frame at a depth of the graph, or -1. @param {View} view @param {number} member @param {number} depth */
function frameAt({ table: { stacks, members }, state }, member, depth) {
  const stack = members.stack[member];
  const start = stacks.starts[stack];
  const end = stacks.starts[stack + 1];
  return depth < end - start ? stacks.indexes[state.inverted ? start + depth : end - 1 - depth] : -1;
}

/** Groups a branch's stacks by the function that comes next. @param {View} view @param {Branch} branch */
function forksOf(view, branch) {
  if (branch.forks) return branch.forks;
  const { stacks } = view.table;
  /** @type {Map<number, Branch>} */
  const forks = new Map();
  for (const member of branch.members) {
    const frame = frameAt(view, member, branch.depth);
    if (frame < 0) continue;
    let fork = forks.get(stacks.functionOf[frame]);
    if (!fork)
      forks.set(stacks.functionOf[frame], (fork = emptyBranch(stacks.frames[frame].function, branch.depth + 1, frame)));
    join(fork, member, view.table);
  }
  return (branch.forks = [...forks.values()].sort((a, b) => b.magnitude - a.magnitude));
}

/** @param {Branch[]} branches @returns {Branch} */
function sumOf(branches) {
  const sum = emptyBranch(`${branches.length} more`, branches[0].depth);
  for (const key of ["magnitude", "bytes"]) sum[key] = branches.reduce((total, b) => total + b[key], 0);
  return sum;
}

/** The member along whose stack the graph is zoomed, or -1, and how far. @param {View} view */
export function zoomOf({ table: { stacks, members }, state }) {
  const [key, depth] = state.zoom.split(":");
  return { key, guide: members.stack.findIndex((stack) => stacks.key[stack] === key), depth: Number(depth) };
}

/**
 * @param {View} view
 * @param {number} pixels The graph's width.
 * @returns {{root: Node, zoomed: Node}}
 */
export function visibleTree(view, pixels) {
  const { table, state } = view;
  /** @type {Map<Node, Branch>} */
  const branchOf = new Map();
  /** @param {Branch} branch @param {Node} [parent] */
  function nodeOf(branch, parent) {
    const node = { ...branch, value: branch.magnitude, parent, children: [] };
    branchOf.set(node, branch);
    return node;
  }

  const root = nodeOf(
    trunk([table, state.inverted], () => {
      const all = emptyBranch("all", 0);
      for (const member of table.members.stack.keys()) join(all, member, table);
      return all;
    }),
  );

  let zoomed = root;
  for (const { guide, depth } = zoomOf(view); guide >= 0 && zoomed.depth < depth;) {
    const name = table.stacks.frames[frameAt(view, guide, zoomed.depth)]?.function;
    const fork = forksOf(view, branchOf.get(zoomed)).find((branch) => branch.name === name);
    if (!fork) break;
    zoomed.children = [nodeOf(fork, zoomed)];
    zoomed = zoomed.children[0];
  }
  for (let node = zoomed.parent; node; node = node.parent) node.value = zoomed.value;

  // The widest nodes are opened first, so that the limit on nodes costs the least detail.
  const least = (zoomed.value * minPixels) / pixels;
  const open = [zoomed];
  for (let drawn = 0; open.length > 0;) {
    const node = open.pop();
    const forks = forksOf(view, branchOf.get(node));
    const wide = forks.filter((fork) => fork.magnitude >= least).slice(0, Math.max(0, maxNodes - drawn));
    // Ordered by name, frames keep their places while a live profile changes.
    node.children = wide.map((fork) => nodeOf(fork, node)).sort((a, b) => (a.name < b.name ? -1 : 1));
    open.push(...node.children);
    open.sort((a, b) => a.value - b.value);
    if (wide.length < forks.length)
      node.children.push({ ...nodeOf(sumOf(forks.slice(wide.length)), node), narrow: true });
    drawn += node.children.length;
  }
  return { root, zoomed };
}
