// The sampler's report on itself.

import { fill, heading, html } from "page/dom.js";

/**
 * What must be seen before the figures: warnings, and the notes of a diff or a scan.
 * @param {import("page/document.js").Document} doc
 */
export function samplerNotices({ kind, health }) {
  if (kind !== "heap") {
    return [
      health.length > 0 &&
        html(
          "div",
          { class: "card notes" },
          health.map(({ text }) => html("p", {}, text)),
        ),
    ];
  }
  return health
    .filter(({ warning }) => warning)
    .map(({ label, text }) =>
      html("div", { class: "notice warning" }, html("strong", {}, label), html("span", {}, text)),
    );
}

/** @param {import("page/view.js").View} view */
export function renderSampler({ doc }) {
  const entry = ({ label, text, warning }) => [
    html("dt", {}, label),
    html("dd", { class: warning && "caution" }, text),
  ];
  fill(
    "sampler",
    html("section", { class: "card" }, heading("How far to trust this"), html("dl", {}, doc.health.flatMap(entry))),
  );
}
