// The holders of a retainers file, as its text report lists them.

import { byID, fill, heading, html } from "page/dom.js";
import { searchable } from "page/view.js";

/**
 * A line of the report; `holder.Row` in Go.
 * @typedef {{depth: number, title: string, retained: string, own: string, blocks: string, details: string[]}} Holder
 */

const indentPixels = 16;

/** @param {import("page/view.js").View} view */
export function renderHolders({ doc, term }) {
  byID("holders").hidden = doc.holders.length === 0;
  const row = (/** @type {Holder} */ { depth, title, retained, own, blocks, details }) =>
    html(
      "tr",
      { class: term !== "" && searchable([title, ...details].join("\n")).includes(term) && "found" },
      html("td", { class: "number strong" }, retained),
      html("td", { class: "number" }, own),
      html("td", { class: "number" }, blocks),
      html(
        "td",
        { class: "holder", style: { paddingLeft: (depth + 1) * indentPixels + "px" } },
        html("code", {}, title),
        details.map((detail) => html("div", { class: "quiet" }, detail)),
      ),
    );
  const titles = ["Retained", "Own", "Blocks"].map((label) => html("th", { class: "number" }, label));
  fill(
    "holders",
    heading("Holders"),
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, titles, html("th", {}, "Holder"))),
      html("tbody", {}, doc.holders.map(row)),
    ),
  );
}
