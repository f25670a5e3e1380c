// The table: a row for each of the user's frames, which opens to the stacks that it sums.

import { framesOf, ownerOf } from "page/document.js";
import { byID, emptyState, fill, heading, html } from "page/dom.js";
import * as format from "page/format.js";
import { memo } from "page/memo.js";
import { setState } from "page/state.js";
import { keyOf } from "page/view.js";

const [firstRows, moreRows] = [15, 100];
const ordered = memo();

/**
 * A line of the table: a row, or one of the members of a row that is open.
 * @typedef {object} Line
 * @property {import("page/document.js").Figures} figures
 * @property {number} at Its place in the figures.
 * @property {number[]} members Those that the search has kept, the largest first.
 * @property {number} size How many it has in all.
 * @property {number} stack That of the first.
 * @property {string} who
 * @property {boolean} [inner]
 */

/**
 * @typedef {object} Column
 * @property {string} key
 * @property {string} label
 * @property {(line: Line) => import("page/dom.js").Child | import("page/dom.js").Child[]} cell
 * @property {(line: Line) => number | string} order Numbers sort downwards, and text upwards.
 * @property {string} style
 */

/** @param {import("page/document.js").Stacks} stacks @param {Line} line @param {boolean} isOpen */
function nameCell(stacks, { stack, members, size, inner }, isOpen) {
  const [frames, at] = [framesOf(stacks, stack), stacks.owner[stack]];
  const names = frames.map((frame) => frame.function);
  const callers = names.slice(at + 1, names.indexOf("main", at) + 1 || undefined).slice(0, 6);
  const path = callers.length > 0 ? "← " + callers.join(" ← ") : "";
  if (inner) {
    return [
      html("div", {}, path || "no callers"),
      html("div", { class: "quiet callers" }, at > 0 && "by way of " + names.slice(0, at).reverse().join(" → ")),
    ];
  }
  const count = (members.length < size ? `${format.count(members.length)} of ` : "") + format.plural(size, "stack");
  return [
    html("div", {}, html("code", {}, frames[at].function), html("span", { class: "quiet" }, format.place(frames[at]))),
    html(
      "div",
      { class: "quiet callers" },
      size > 1 && html("span", { class: "opener" }, `${isOpen ? "▾" : "▸"} ${count}`),
      path,
    ),
  ];
}

/** @param {import("page/view.js").View} view @param {(line: Line) => boolean} isOpen @returns {Column[]} */
function columnsOf({ doc, table, state }, isOpen) {
  const { stacks } = table;
  const share = ({ figures, at }) => Math.abs(figures.bytes[at]) / table.magnitude;
  const text = (key, label, style, cell) => ({ key, label, style, cell, order: cell });
  return [
    {
      key: "function",
      label: "Function and its callers",
      style: "name",
      cell: (line) => nameCell(stacks, line, isOpen(line)),
      order: ({ stack }) => ownerOf(stacks, stack).function,
    },
    table.members.stack.some((stack) => stacks.kind[stack]) &&
      text("kind", "Memory", "quiet minor", ({ stack }) => stacks.kind[stack]),
    doc.processes.rows.length > 1 && text("process", "Process", "process", ({ who }) => who),
    state.by && text("thread", "Thread", "process", ({ stack }) => stacks.thread[stack]),
    {
      key: "bytes",
      label: table.label,
      style: "number strong",
      cell: ({ figures, at }) => format.figure(table, figures, at),
      order: ({ at }) => -at,
    },
    table.hasMargins && {
      key: "interval",
      label: "95% interval",
      style: "number quiet",
      cell: ({ figures, at }) => format.interval(figures.margin[at]),
      order: ({ figures, at }) => figures.margin[at],
    },
    table.hasObjects && {
      key: "objects",
      label: "Blocks",
      style: "number minor",
      cell: ({ figures, at }) =>
        (table.signed && figures.objects[at] > 0 ? "+" : "") + format.count(figures.objects[at]),
      order: ({ figures, at }) => figures.objects[at],
    },
    {
      key: "share",
      label: "Share",
      style: "number minor",
      cell: (line) => [format.percent(share(line)), meter(share(line))],
      order: share,
    },
  ].filter(Boolean);
}

/** @param {number} share */
const meter = (share) => html("span", { class: "meter" }, html("span", { style: { width: format.percent(share) } }));

/** The rows that have a match, in Go's order. @param {import("page/view.js").View} view @returns {Line[]} */
function rowsOf({ table: { rows, members }, matches }) {
  const lines = [];
  let at = 0;
  for (const member of matches) {
    while (member >= rows.first[at] + rows.size[at]) at++;
    if (lines.at(-1)?.at !== at) {
      lines.push({
        figures: rows,
        at,
        members: [],
        size: rows.size[at],
        stack: members.stack[member],
        who: rows.who[at],
      });
    }
    lines.at(-1).members.push(member);
  }
  return lines;
}

/** @param {import("page/document.js").Table} table @param {number} at @returns {Line} */
function memberLine({ members, stacks }, at) {
  const stack = members.stack[at];
  return { figures: members, at, members: [at], size: 1, stack, who: stacks.who[stack], inner: true };
}

/** @param {import("page/view.js").View} view */
export function renderTable(view) {
  const { doc, state, table, matches, selected } = view;
  byID("table").hidden = table.members.stack.length === 0 || doc.holders.length > 0;
  if (matches.length === 0) {
    const advice = "Search looks for part of a function or file name.";
    return fill("table", heading("Stacks"), emptyState("No stack matches", advice));
  }

  const opened = state.open ? matches.find((member) => keyOf(table, member) === state.open) : undefined;
  const isOpen = (line) => line.size > 1 && line.members.includes(opened);
  const columns = columnsOf(view, isOpen);
  const sorted =
    columns.find(({ key }) => key === state.sort.replace("-", "")) ?? columns.find(({ key }) => key === "bytes");
  const sign =
    (typeof sorted.order(memberLine(table, matches[0])) === "string") === state.sort.startsWith("-") ? -1 : 1;
  const rows = ordered([matches, state.sort], () =>
    rowsOf(view)
      .map((line) => ({ line, key: sorted.order(line) }))
      .sort((a, b) => (a.key < b.key ? -sign : a.key > b.key ? sign : 0))
      .map(({ line }) => line),
  );
  const limit = Number(state.rows) || firstRows;
  const inner = (row) => (isOpen(row) ? row.members.slice(0, limit).map((member) => memberLine(table, member)) : []);
  const lines = rows.slice(0, limit).flatMap((row) => [row, ...inner(row)]);
  const current =
    (state.inner && lines.find((line) => line.inner && line.at === selected)) ||
    lines.find((line) => line.members.includes(selected));

  const header = ({ key, label, style }) =>
    html(
      "th",
      { class: style, "aria-sort": key === sorted.key && (sign > 0 ? "ascending" : "descending") },
      html("button", { id: "sort-" + key, sets: { sort: state.sort === key ? "-" + key : key } }, label),
    );
  const draw = (/** @type {Line} */ line) => {
    const key = keyOf(table, line.members[0]);
    return html(
      "tr",
      {
        id: (line.inner ? "stack-" : "row-") + key,
        class: line.inner && "inner",
        tabindex: line === (current ?? lines[0]) ? 0 : -1,
        "aria-current": line === current && "true",
        "aria-expanded": line.size > 1 && String(isOpen(line)),
        sets: { stack: key, inner: line.inner ? "1" : "", ...(line.size > 1 && { open: isOpen(line) ? "" : key }) },
      },
      columns.map(({ style, cell }) => html("td", { class: style }, cell(line))),
    );
  };
  const counts = `${format.plural(rows.length, "row")}, ${format.plural(matches.length, "stack")}`;
  const hasMore = rows.length > limit || lines.some((line) => isOpen(line) && line.members.length > limit);
  fill(
    "table",
    heading("Stacks", html("span", { class: "quiet" }, counts)),
    html(
      "table",
      { role: "treegrid" },
      html("thead", {}, html("tr", {}, columns.map(header))),
      html("tbody", {}, lines.map(draw)),
    ),
    hasMore && html("button", { id: "more", sets: { rows: String(limit + moreRows) } }, "Show more"),
  );
}

byID("table").addEventListener("keydown", (event) => {
  const row = /** @type {HTMLElement} */ (event.target).closest("tbody tr");
  if (!row || event.altKey) return;
  const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
  const toggles = { true: ["Enter", "ArrowLeft"], false: ["Enter", "ArrowRight"] }[row.ariaExpanded] ?? [];
  if (next) {
    const { stack, inner } = JSON.parse(next.dataset.sets);
    next.focus();
    setState({ stack, inner }, "row");
  } else if (toggles.includes(event.key)) row.click();
  else return;
  event.preventDefault();
});
