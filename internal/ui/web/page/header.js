// The top of the page: what is profiled, what that costs, and the tabs.

import { chooser, fill, html } from "page/dom.js";
import { feed, pauseReason } from "page/feed.js";
import * as format from "page/format.js";
import { currentState } from "page/state.js";

const nextTheme = { "": "light", light: "dark", dark: "" };

/** The tabs that a document has something for. @param {import("page/document.js").Document} doc */
export function tabsOf(doc) {
  return [
    { key: "profile", label: doc.kind === "retainers" ? "Retainers" : "Profile" },
    (doc.live || doc.suspects.length > 0) && { key: "suspects", label: "Leak suspects", count: doc.suspects.length },
    (doc.live || (doc.kind === "heap" && doc.processes.rows.some(({ pid }) => pid))) && {
      key: "processes",
      label: "Processes",
      count: doc.processes.rows.length,
    },
    doc.kind === "heap" && doc.health.length > 0 && { key: "sampler", label: "Sampler" },
  ].filter(Boolean);
}

/** Says whether the figures are live, and if not, why. */
export function renderFreshness() {
  const reason = pauseReason();
  const label =
    { frozen: "Frozen", selection: "Paused while text is selected" }[reason] ?? (feed.stale ? "Stale" : "Live");
  const sets = { paused: currentState().paused ? "" : "1" };
  const button = { id: "pause", class: label === "Live" && "on", title: "Stops this page from refreshing", sets };
  fill("freshness", feed.doc?.live && html("button", button, label));
}

/** What they choose applies to everything on the page. @param {import("page/view.js").View} view */
function choosers({ doc, state }) {
  const files = doc.choices.files.map((name, index) => [String(index), name]);
  const pids = [["", "All processes"], ...doc.choices.pids];
  const threads = [["", "All threads"], ...doc.choices.threads.map((name) => [name, name])];
  const split = { id: "by-thread", "aria-pressed": String(!!state.by), sets: { by: state.by ? "" : "thread" } };
  return [
    files.length > 1 && chooser("file", "File", String(doc.file), files),
    (pids.length > 2 || state.pid) && chooser("pid", "Process", state.pid, pids),
    (threads.length > 2 || state.thread) && chooser("thread", "Thread", state.thread, threads),
    ((threads.length > 2 && !state.thread) || state.by) && html("button", split, "By thread"),
  ];
}

/** @param {import("page/view.js").View} view @param {string} tab */
export function renderHeader(view, tab) {
  const { doc, state } = view;
  document.title = doc.title + " · allocprof";
  const when = doc.time > 0 && !doc.live && new Date(doc.time).toLocaleString();
  const length = doc.time > doc.start && doc.start > 0 && format.duration(doc.time - doc.start);
  fill(
    "subject",
    html("strong", {}, doc.title),
    html("span", { class: "quiet" }, [when, length, doc.overhead].filter(Boolean).join(" · ")),
  );

  fill("choosers", choosers(view));
  fill(
    "themes",
    html("button", { id: "theme", sets: { theme: nextTheme[state.theme] } }, "Theme: " + (state.theme || "auto")),
  );

  const button = ({ key, label, count = 0 }) =>
    html(
      "button",
      { id: "tab-" + key, "aria-current": key === tab && "page", sets: { tab: key } },
      label,
      count > 0 && html("span", { class: "badge" }, format.count(count)),
    );
  fill("tabs", tabsOf(doc).map(button));
  fill("scope", doc.scope);
}
