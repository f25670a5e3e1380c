// Keeps the answers in step with the URL and with a running profile, and knows how fresh they are.

import { Missing, changeQuery, documentQuery, loadChange, loadDocument } from "page/document.js";
import { currentState } from "page/state.js";
import { timedMeasure } from "page/view.js";

const refreshMilliseconds = 2000;
/** An answer that takes longer than this, and than thrice the last one, makes the figures stale. */
const lateMilliseconds = 3000;

/** What the page has to show. */
export const feed = {
  /** @type {import("page/document.js").Document | undefined} */
  doc: undefined,
  /** @type {import("page/document.js").Table | undefined} */
  change: undefined,
  /** Why there is no document, or no change, for the URL. */
  missing: "",
  missingChange: "",
  /** Why the document is older than it should be. */
  stale: "",
  restarted: false,
  /** Set while the answer for the URL is on its way. */
  waiting: false,
};

/** The queries that were last asked, and the one that `feed.doc` answers. */
const asked = { doc: "", change: "", shown: "" };
let [timer, tookMilliseconds, turn] = [0, 0, 0];
/** @type {() => void} */
let notify;

/** Why a running profile is not refreshed, if it is not. */
export function pauseReason() {
  if (currentState().paused) return "frozen";
  return getSelection().isCollapsed ? "" : "selection";
}

/** @param {() => void} render is called whenever there is something new to show. */
export function follow(render) {
  notify = render;
  addEventListener("hashchange", () =>
    keyOf(documentQuery(currentState())) === asked.doc ? updateChange() : refresh(),
  );
  document.addEventListener("visibilitychange", () => feed.doc?.live && schedule(0));
  refresh();
}

/** @param {object} query */
const keyOf = (query) => JSON.stringify(query);

async function refresh() {
  const [query, mine] = [documentQuery(currentState()), ++turn];
  asked.doc = keyOf(query);
  feed.waiting = asked.doc !== asked.shown;
  clearTimeout(timer);
  timer = setTimeout(
    () => {
      feed.stale ||= feed.doc
        ? "allocprof does not answer. It may be suspended or very busy."
        : "Waiting for allocprof.";
      notify();
    },
    Math.max(lateMilliseconds, 3 * tookMilliseconds),
  );
  const { doc, error } = await loadDocument(query).then(
    (doc) => ({ doc }),
    (error) => ({ error }),
  );
  if (mine !== turn) return;
  clearTimeout(timer);
  tookMilliseconds = doc?.took ?? 0;
  accept(doc, error);
  // A large profile is fetched less often, so that watching it stays cheap for the host.
  if (error || doc.live) schedule(Math.max(refreshMilliseconds, 10 * tookMilliseconds));
  await updateChange();
}

/** @param {import("page/document.js").Document} [doc] @param {Error} [error] */
function accept(doc, error) {
  feed.missing = error instanceof Missing ? error.message : "";
  feed.stale = error && !feed.missing ? `No answer from allocprof (${error.message}).` : "";
  if (doc?.live && asked.shown && feed.doc && doc.start !== feed.doc.start) [feed.restarted, asked.change] = [true, ""];
  // Only figures for this very URL may outlast a failure.
  if (doc || feed.missing || asked.doc !== asked.shown) [feed.doc, asked.shown] = [doc, asked.doc];
  feed.waiting = false;
}

/** @param {number} delay */
function schedule(delay) {
  clearTimeout(timer);
  const idle = () => feed.doc && (pauseReason() || document.hidden);
  timer = setTimeout(() => (idle() ? schedule(refreshMilliseconds / 10) : refresh()), delay);
}

/** The past does not change, so a change is asked for once. It stays even when allocprof forgets its moments. */
async function updateChange() {
  const state = currentState();
  if (feed.waiting) return;
  const query =
    feed.doc?.kind === "heap" && state.from && state.to && changeQuery(state, timedMeasure(feed.doc, state));
  const key = query ? keyOf(query) : "";
  if (key === asked.change) return notify();
  asked.change = key;
  const { change, error } = await (query ? loadChange(query) : Promise.resolve()).then(
    (change) => ({ change }),
    (error) => ({ error }),
  );
  if (asked.change !== key) return;
  [feed.change, feed.missingChange] = [change, error?.message ?? ""];
  if (error && !(error instanceof Missing)) asked.change = "failed";
  notify();
}
