// The account of RSS: its parts, their likely cause, and the command for the next depth.

import { byID, fill, heading, html } from "page/dom.js";
import * as format from "page/format.js";

/**
 * @typedef {{key: string, label: string, bytes: number, change: number, margin: number, inner?: boolean, behind?: string}} Line
 * @typedef {{of: string, total: Line, parts: Line[], notes?: string[], cause: string, next?: string}} Account
 */

/** @param {import("page/view.js").View} view */
export function renderAccount({ doc: { account } }) {
  byID("account").hidden = !account;
  if (!account) return;
  const row = (/** @type {Line} */ { key, label, bytes, change, margin, inner, behind }) =>
    html(
      "tr",
      { id: "part-" + key, class: inner && "inner" },
      html("th", { scope: "row" }, label),
      html("td", { class: "number" }, format.bytes(bytes)),
      html("td", { class: "number strong" }, format.signedBytes(change)),
      html("td", { class: "number quiet minor" }, margin > 0 && format.interval(margin)),
      html("td", { class: "quiet behind" }, behind),
    );
  const titles = ["Now", "Since the attach", "95% interval"].map((title, column) =>
    html("th", { class: column < 2 ? "number" : "number minor" }, title),
  );
  fill(
    "account",
    heading("Where the RSS is", html("span", { class: "quiet" }, account.of)),
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, html("th"), titles, html("th", { class: "behind" }))),
      html("tbody", {}, [account.total, ...(account.parts ?? [])].map(row)),
    ),
    (account.notes ?? []).map((note) => html("p", { class: "quiet" }, note)),
    html("p", { id: "cause" }, account.cause, account.next && [" Next: ", html("code", {}, account.next)]),
  );
}
