// Draws the page, and turns what the reader does into changes of the URL.

import { renderAccount } from "page/account.js";
import { renderDetail } from "page/detail.js";
import { byID, fill, html } from "page/dom.js";
import { feed, follow } from "page/feed.js";
import { renderFlame } from "page/flame.js";
import * as format from "page/format.js";
import { renderFreshness, renderHeader, tabsOf } from "page/header.js";
import { renderHolders } from "page/holders.js";
import { renderMeasures } from "page/measures.js";
import { renderProcesses } from "page/processes.js";
import { renderSampler, samplerNotices } from "page/sampler.js";
import { currentState, setState } from "page/state.js";
import { renderSuspects, suspectNotice } from "page/suspects.js";
import { renderTable } from "page/table.js";
import { renderTimeline } from "page/timeline.js";
import { viewOf } from "page/view.js";

const search = /** @type {HTMLInputElement} */ (byID("search"));

/** @param {import("page/view.js").View} view */
function renderProfile(view) {
  fill("notices", suspectNotice(view.doc), samplerNotices(view.doc));
  if (search.value !== view.state.search) search.value = view.state.search;
  const parts = [renderAccount, renderMeasures, renderTimeline, renderFlame, renderHolders, renderTable, renderDetail];
  for (const part of parts) part(view);
}

const sections = {
  profile: renderProfile,
  suspects: renderSuspects,
  processes: renderProcesses,
  sampler: renderSampler,
};

function renderProblems() {
  const { doc, stale, missing, missingChange, restarted } = feed;
  const notice = (...parts) => html("div", { class: "notice warning" }, parts);
  const reset = (id, label, sets) => html("button", { id, sets }, label);
  fill(
    "problem",
    stale && notice(stale + (doc?.live ? ` These figures are from ${format.clock(doc.time)}.` : "")),
    missing && notice(missing, reset("show-all", "Show everything", { file: "", pid: "", thread: "", by: "" })),
    missingChange && notice(missingChange, reset("forget-moments", "Clear", { from: "", to: "", measure: "" })),
    restarted && doc && notice(`allocprof was restarted at ${format.clock(doc.start)}, and counts from then.`),
  );
}

function render() {
  const { doc, change } = feed;
  const state = currentState();
  document.documentElement.dataset.theme = state.theme;
  renderProblems();
  renderFreshness();
  if (feed.waiting) return;
  const tab = doc && (tabsOf(doc).find(({ key }) => key === state.tab)?.key ?? "profile");
  for (const key of Object.keys(sections)) byID(key).hidden = key !== tab;
  if (!doc) return;
  const view = viewOf(doc, change, state);
  renderHeader(view, tab);
  sections[tab](view);
}

addEventListener("resize", render);
document.addEventListener("selectionchange", renderFreshness);

addEventListener("click", (event) => {
  const sets = /** @type {Element} */ (event.target).closest("[data-sets]")?.getAttribute("data-sets");
  if (sets) setState(JSON.parse(sets));
});

addEventListener("change", ({ target }) => {
  if (target instanceof HTMLSelectElement) setState({ [target.name]: target.value });
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.select();
});

search.addEventListener("input", () => setState({ search: search.value }, "search"));

follow(render);
