// Everything about one stack: its frames, and how long its blocks live.

import { framesOf } from "page/document.js";
import { byID, fill, heading, html } from "page/dom.js";
import * as format from "page/format.js";

/** @param {import("page/view.js").View} view */
export function renderDetail({ doc, table: { stacks, members }, selected }) {
  byID("detail").hidden = selected === undefined;
  if (selected === undefined) return;
  const stack = members.stack[selected];
  fill(
    "detail",
    heading(
      doc.kind === "retainers" ? "Path to the root" : "Whole stack",
      html("code", { class: "quiet", title: "stack_id" }, stacks.id[stack]),
    ),
    frameList(stacks, stack),
    histograms(doc, stacks, stack),
    stacks.origins[stack] && [
      heading("Allocated at"),
      html(
        "ol",
        { class: "frames" },
        stacks.origins[stack].map((name) => html("li", {}, html("code", {}, name))),
      ),
    ],
  );
}

/** @param {import("page/document.js").Stacks} stacks @param {number} stack */
export function frameList(stacks, stack) {
  const item = (frame, index) =>
    html(
      "li",
      {
        class: index === stacks.owner[stack] && "owner",
        title: [frame.full, frame.file ?? frame.module].join("\n").trim(),
      },
      html("code", {}, frame.function),
      html("span", { class: "quiet" }, format.place(frame)),
    );
  return html("ol", { class: "frames" }, framesOf(stacks, stack).map(item));
}

/** @param {import("page/document.js").Document} doc @param {import("page/document.js").Stacks} stacks @param {number} stack */
export function histograms(doc, stacks, stack) {
  const figure = (caption, /** @type {number[]} */ buckets) => {
    const most = Math.max(0, ...(buckets ?? []));
    const bar = (label, index) => {
      const bytes = buckets[index] ?? 0;
      return html(
        "div",
        { title: `${label}: ${format.bytes(bytes)}` },
        html("span", { class: "column" }, html("span", { style: { height: format.percent(bytes / most) } })),
        label,
      );
    };
    return (
      most > 0 &&
      html("figure", {}, html("figcaption", {}, caption), html("div", { class: "histogram" }, doc.ageBuckets.map(bar)))
    );
  };
  return [
    figure((stacks.kind[stack] ? "Resident" : "Live") + " bytes by age", stacks.ages[stack]),
    figure("Freed bytes by lifetime", stacks.lifetimes[stack]),
  ];
}
