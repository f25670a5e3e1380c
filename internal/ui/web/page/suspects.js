// Leak suspects: a notice above the profile, and a section with the evidence.

import { frameList, histograms } from "page/detail.js";
import { framesOf, ownerOf } from "page/document.js";
import { emptyState, fill, html } from "page/dom.js";
import * as format from "page/format.js";

/** @param {import("page/document.js").Document} doc */
export function suspectNotice(doc) {
  const [first, ...others] = doc.suspects;
  if (!first) return null;
  const owner = ownerOf(doc.stacks, first.stack);
  return html(
    "div",
    { class: "notice suspect" },
    html("strong", {}, "Leak suspect"),
    html("code", {}, owner.function),
    html("span", {}, [format.place(owner), first.evidence].filter(Boolean).join(" · ")),
    html(
      "button",
      { id: "see-suspects", sets: { tab: "suspects" } },
      others.length > 0 ? `See all ${doc.suspects.length}` : "See the stack",
    ),
  );
}

/** @param {import("page/view.js").View} view */
export function renderSuspects({ doc }) {
  const card = ({ stack, measure, who, evidence }) => {
    const key = doc.stacks.key[stack];
    const zoom = `${key}:${framesOf(doc.stacks, stack).length - doc.stacks.owner[stack]}`;
    const sets = { tab: "profile", measure, search: "", inverted: "", stack: key, zoom };
    return html(
      "section",
      { class: "card" },
      html(
        "div",
        { class: "heading" },
        html("h2", {}, html("code", {}, ownerOf(doc.stacks, stack).function)),
        html("span", { class: "quiet" }, who),
        html("span", { class: "evidence" }, evidence),
        html("div", { class: "tools" }, html("button", { id: "show-" + key, sets }, "Show in the flame graph")),
      ),
      html(
        "div",
        { class: "split" },
        frameList(doc.stacks, stack),
        html("div", {}, histograms(doc, doc.stacks, stack)),
      ),
    );
  };
  const advice =
    "A stack is a suspect while its old blocks or pages keep growing. That takes a while to show, " +
    "and a cache that fills and levels off is not one.";
  fill(
    "suspects",
    doc.suspects.map(card),
    doc.suspects.length === 0 && html("section", { class: "card" }, emptyState("No leak suspects", advice)),
  );
}
