// Applies the state to Go's answers: which table is shown, what the search finds, and what is selected.

import { indexesOf } from "page/document.js";
import { memo } from "page/memo.js";

/** @typedef {import("page/document.js").Document} Document */
/** @typedef {import("page/document.js").Table} Table */
/** @typedef {import("page/state.js").State} State */
/** @typedef {ReturnType<typeof viewOf>} View */

const searched = memo();

/** The measure of the timeline. @param {Document} doc @param {State} state */
export function timedMeasure({ timelines }, state) {
  const shown = state.measure === "change" ? state.of : state.measure;
  return (shown === "resident" || !timelines.live) && timelines.resident ? "resident" : "live";
}

/** Spaces do not count, since demanglers and people put them in different places. @param {string} text */
export const searchable = (text) => text.toLowerCase().replaceAll(" ", "");

/** @param {Document} doc @param {Table | undefined} change @param {State} state */
export function viewOf(doc, change, state) {
  const tables = change ? [...doc.tables, change] : doc.tables;
  const table = tables.find(({ key }) => key === state.measure) ?? tables.find(({ key }) => key === doc.opening);
  const { stacks, members } = table;

  const term = searchable(state.search);
  const { frameMatches, matches } = searched([table, term], () => {
    const all = [...members.stack.keys()];
    if (!term) return { frameMatches: [], matches: all };
    const frameMatches = stacks.frames.map((frame) =>
      searchable([frame.function, frame.full, frame.file ?? frame.module].join("\n")).includes(term),
    );
    const found = (stack) =>
      indexesOf(stacks, stack).some((at) => frameMatches[at]) ||
      stacks.origins[stack]?.some((name) => searchable(name).includes(term));
    return { frameMatches, matches: all.filter((member) => found(members.stack[member])) };
  });

  /** @type {number | undefined} */
  const selected = matches.find((member) => keyOf(table, member) === state.stack) ?? matches[0];
  return { doc, state, timed: timedMeasure(doc, state), tables, table, term, frameMatches, matches, selected };
}

/** Names a member of a table from one refresh to the next. @param {Table} table @param {number} member */
export const keyOf = ({ stacks, members }, member) => stacks.key[members.stack[member]];
