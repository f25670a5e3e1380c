// The row of cards that has each measure's total, and chooses among them.

import { fill, html } from "page/dom.js";
import * as format from "page/format.js";

/** @param {import("page/view.js").View} view */
export function renderMeasures({ tables, table: shown }) {
  const card = (/** @type {import("page/document.js").Table} */ table) =>
    html(
      "button",
      { id: "measure-" + table.key, "aria-pressed": String(table === shown), sets: { measure: table.key } },
      html("span", { class: "label" }, table.label),
      html(
        "span",
        {},
        html("strong", {}, format.figure(table, table.total, 0)),
        html("span", { class: "quiet" }, table.total.margin[0] > 0 && format.interval(table.total.margin[0])),
      ),
      html("span", { class: "quiet hint" }, format.withTimes(table.hint, table)),
    );
  fill("measures", tables.map(card));
  fill(
    "measure-notes",
    shown.notes.map((note) => html("p", {}, note)),
  );
}
