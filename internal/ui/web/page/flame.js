// Draws the flame graph, and lets the pointer and the keyboard move through it.

import { flamegraph, select } from "d3-flame-graph";
import { indexesOf } from "page/document.js";
import { byID, emptyState, fill, html } from "page/dom.js";
import * as format from "page/format.js";
import { setState } from "page/state.js";
import { visibleTree, zoomOf } from "page/tree.js";
import { keyOf } from "page/view.js";

/** @typedef {import("page/tree.js").Node} Node */

const rowHeight = 22;
/** The width below which the library leaves a label out. */
const labelPixels = 35;
const shades = 6;
const container = byID("flame");

/** The browser's own tooltip, written only for the box under the pointer. */
const tooltip = Object.assign(() => {}, {
  show: (_, drawn) => (container.title = describe(drawn.data).filter(Boolean).join("  ")),
  hide: () => container.removeAttribute("title"),
});

/** @type {{view: import("page/view.js").View, zoomed: Node, cursor: Node}} */
let shown;

/** @param {import("page/view.js").View} view */
export function renderFlame(view) {
  const { state, table } = view;
  fill("flame-title", format.withTimes(table.title, table));
  fill("matches", state.search && describeMatches(view));
  fill("flame-tools", tools(view));
  container.hidden = table.members.stack.length === 0;
  fill("flame-empty", container.hidden && emptyState("Nothing to show", table.whenEmpty));
  if (container.hidden) return fill("flame-status");

  const width = container.clientWidth;
  const { root, zoomed } = visibleTree(view, width);
  const cursor = shown?.view.state.zoom === state.zoom ? counterpart(shown.cursor, root) : zoomed;
  shown = { view, zoomed, cursor };

  const chart = flamegraph()
    .width(width)
    .cellHeight(rowHeight)
    .inverted(true)
    .transitionDuration(0)
    .tooltip(tooltip)
    .onHover((drawn) => moveCursor(drawn.data));
  select(container).datum(root).call(chart);

  const boxes = select(container).selectAll("g");
  let depth = 0;
  boxes.each((drawn) => (depth = Math.max(depth, drawn.depth)));
  container.querySelector("svg").setAttribute("height", String((depth + 1) * rowHeight));
  boxes.attr("class", (drawn) => classOf(drawn.data));
  boxes.classed("unlabelled", (drawn) => (drawn.x1 - drawn.x0) * width < labelPixels);
  // In place of the library's zoom, which could only stretch the pruned tree that it was given.
  boxes.on("click", (_, drawn) => zoomTo(drawn.data));
  moveCursor(cursor);
}

/** @param {import("page/view.js").View} view */
function tools(view) {
  const { table, state } = view;
  // Inverted, the zoom stays on the same frame, counted from the other end of its stack.
  const { key, guide, depth } = zoomOf(view);
  const zoom = guide < 0 ? "" : `${key}:${indexesOf(table.stacks, table.members.stack[guide]).length + 1 - depth}`;
  const inverted = { inverted: state.inverted ? "" : "1", zoom };
  return [
    html("button", { id: "invert", "aria-pressed": String(!!state.inverted), sets: inverted }, "Inverted"),
    html("button", { id: "reset-zoom", disabled: !state.zoom && "", sets: { zoom: "" } }, "Reset zoom"),
  ];
}

/** @param {import("page/view.js").View} view */
function describeMatches({ matches, table }) {
  const sum = (weigh) => matches.reduce((total, member) => total + weigh(table.members.bytes[member]), 0);
  const share = format.percent(sum(Math.abs) / (table.magnitude || 1));
  return `${format.plural(matches.length, "stack matches", "stacks match")}: ${format.amount(table, sum(Number))}, ${share}`;
}

/** Finds a node of an earlier tree in a new one, or else its nearest caller. @param {Node} node @param {Node} root */
function counterpart(node, root) {
  if (!node.parent) return root;
  const parent = counterpart(node.parent, root);
  return parent.children.find((child) => child.name === node.name) ?? parent;
}

/** @param {Node} node */
function classOf(node) {
  const { view, zoomed } = shown;
  const classes = ["frame", node.depth < zoomed.depth ? "above" : ""];
  if (node.frame === undefined) return [...classes, "plain"].join(" ");
  if (view.state.search) classes.push(view.frameMatches[node.frame] ? "match" : "plain");
  else if (view.table.signed) classes.push(node.bytes < 0 ? "shrank" : "grew");
  else {
    const hash = [...node.name].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 65521, 0);
    classes.push("shade-" + (hash % shades));
  }
  return classes.join(" ");
}

/** @param {Node} node */
function describe(node) {
  const { table } = shown.view;
  return [
    node.narrow ? `${node.name}, too narrow to draw: zoom in, or use the table` : node.name,
    node.frame === undefined ? "" : format.place({ ...table.stacks.frames[node.frame], line: 0 }),
    node.parent ? format.amount(table, node.bytes) : format.figure(table, table.total, 0),
    format.percent(node.magnitude / table.magnitude),
  ];
}

/** @param {Node} node */
function moveCursor(node) {
  shown.cursor = node;
  container.querySelector(".cursor")?.classList.remove("cursor");
  const box = select(container)
    .selectAll("g")
    .filter((drawn) => drawn.data === node);
  box.classed("cursor", true);
  const [name, ...facts] = describe(node);
  fill(
    "flame-status",
    html("code", {}, name),
    facts.map((fact) => fact && html("span", {}, fact)),
  );
  return box.node();
}

/** Zooms to a node, and selects its largest stack. @param {Node} node */
function zoomTo(node) {
  if (node.narrow) node = node.parent;
  const { table } = shown.view;
  const size = (member) => Math.abs(table.members.bytes[member]);
  const key = keyOf(
    table,
    node.members.reduce((a, b) => (size(b) > size(a) ? b : a)),
  );
  setState({ zoom: node.parent ? `${key}:${node.depth}` : "", stack: key });
}

container.addEventListener("keydown", (event) => {
  const { cursor, zoomed } = shown;
  const siblings = cursor.parent?.children ?? [];
  const step = (node) => node && moveCursor(node)?.scrollIntoView({ block: "nearest" });
  const action = {
    ArrowUp: () => step(cursor.parent),
    ArrowDown: () => step(cursor.children.toSorted((a, b) => b.value - a.value)[0]),
    ArrowLeft: () => step(siblings[siblings.indexOf(cursor) - 1]),
    ArrowRight: () => step(siblings[siblings.indexOf(cursor) + 1]),
    Enter: () => zoomTo(cursor),
    Escape: () => zoomTo(zoomed.parent ?? zoomed),
  }[event.key];
  if (!action || event.altKey) return;
  event.preventDefault();
  action();
});
