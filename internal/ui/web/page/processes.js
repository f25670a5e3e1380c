// The processes, each with its hook, cost and coverage.

import { emptyState, fill, html } from "page/dom.js";

/**
 * `processTable` in Go. A figure that is not known is empty.
 * @typedef {{columns: string[], rows: {pid: string, name: string, allocator: string, hook: string, figures: string[],
 *   status: string, caution: boolean}[]}} Processes
 */

/** @param {import("page/view.js").View} view */
export function renderProcesses({ doc: { processes, choices } }) {
  const offered = new Set(choices.pids.map(([pid]) => pid));
  const number = (text, tag = "td") => html(tag, { class: "number" }, text);
  const row = ({ pid, name, allocator, hook, figures, status, caution }) => {
    const choose = { id: "process-" + pid, class: "link", sets: { tab: "profile", pid, zoom: "" } };
    return html(
      "tr",
      {},
      number(pid),
      html("td", {}, offered.has(pid) ? html("button", choose, name) : name),
      html("td", {}, allocator),
      html("td", {}, hook),
      figures.map((figure) => number(figure)),
      html("td", { class: caution ? "caution" : "quiet" }, status),
    );
  };
  const header = html(
    "tr",
    {},
    number("PID", "th"),
    ["Process", "Allocator", "Hook"].map((label) => html("th", {}, label)),
    processes.columns.map((label) => number(label, "th")),
    html("th", {}, "Status"),
  );
  const contents =
    processes.rows.length > 0
      ? html("table", {}, html("thead", {}, header), html("tbody", {}, processes.rows.map(row)))
      : emptyState("No processes", "A process is listed as soon as allocprof finds it.");
  fill("processes", html("section", { class: "card" }, contents));
}
