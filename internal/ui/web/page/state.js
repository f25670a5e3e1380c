// The view lives in the URL's fragment, so that it can be shared, reloaded and gone back to.

const defaults = {
  tab: "profile",
  file: "",
  measure: "",
  pid: "",
  thread: "",
  /** "thread" splits the rows by it. */
  by: "",
  search: "",
  inverted: "",
  /** A stack's key and a depth on it, as "KEY:DEPTH". */
  zoom: "",
  /** A column's key; a leading "-" reverses its order. */
  sort: "bytes",
  rows: "",
  stack: "",
  /** Set if the stack is selected inside its row, and not as the row. */
  inner: "",
  /** The key of a stack whose row is open. */
  open: "",
  /** The measure of the timeline, while its change is shown. */
  of: "",
  /** The IDs of the two moments compared. */
  from: "",
  to: "",
  paused: "",
  theme: "",
};

/** @typedef {typeof defaults} State */

/** @returns {State} */
export function currentState() {
  const state = { ...defaults, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  // One thread has nothing to split.
  return state.thread ? { ...state, by: "" } : state;
}

/** The gesture that made the present entry of the browser's history. */
let last = { gesture: "", hash: "" };

/**
 * @param {Partial<State>} changes
 * @param {string} gesture Steps that follow each other under one such name are one entry of the browser's history.
 */
export function setState(changes, gesture = "") {
  const fragmentOf = (state) =>
    "#" + new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== defaults[key]));
  const fragment = fragmentOf({ ...currentState(), ...changes });
  if (fragment === fragmentOf(currentState())) return;
  if (gesture && gesture === last.gesture && location.hash === last.hash) location.replace(fragment);
  else location.hash = fragment;
  last = { gesture, hash: location.hash };
}
