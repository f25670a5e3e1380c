// Gets Go's answers: from the page itself in a saved report, or else from the server.
// They have every figure, interval and rank. The page only draws them.

import { byID } from "page/dom.js";

/** @typedef {{function: string, file?: string, line?: number, module?: string, full?: string}} Frame */

/**
 * The stacks that answers refer to by number; `dictionary` in Go. A stack's frames lie between its start and the
 * next, leaf first, and the one at `owner` gives it its name. `functionOf` has, for each frame, the first with
 * the same function.
 * @typedef {{frames: Frame[], functionOf: number[], id: string[], key: string[], owner: number[], who: string[],
 *   thread: string[], kind: string[], ages: number[][], lifetimes: number[][], origins: Record<number, string[]>,
 *   indexes: Int32Array, starts: Int32Array}} Stacks
 */

/** @typedef {{bytes: number[], margin: number[], objects: number[], noise: number[]}} Figures */

/**
 * One measure, ranked; `table` in Go. A row's members are the next `size` ones, from `first`.
 * @typedef {object} Table
 * @property {string} key
 * @property {string} label
 * @property {string} title
 * @property {string} hint
 * @property {string} whenEmpty
 * @property {string[]} notes
 * @property {number[]} [times] Those of the two moments of a change.
 * @property {boolean} signed
 * @property {boolean} hasMargins
 * @property {boolean} hasObjects
 * @property {Figures} total It has one entry.
 * @property {number} magnitude The sum of the members' bytes, without their signs.
 * @property {Figures & {size: number[], first: number[], who: string[]}} rows
 * @property {Figures & {stack: number[]}} members
 * @property {Stacks} stacks
 */

/**
 * `timeline` in Go.
 * @typedef {{ids: string[], times: number[], names: string[], offered: number[], total: number[], left: number[],
 *   series: {name: string, bytes: number[]}[], exits: {moment: number, text: string}[]}} Timeline
 */

/**
 * All that the page shows of one file, process and thread; `document` in Go.
 * @typedef {object} Document
 * @property {string} title
 * @property {"heap" | "retainers" | "diff"} kind
 * @property {boolean} live
 * @property {number} start
 * @property {number} time
 * @property {string} scope
 * @property {string} overhead
 * @property {number} file
 * @property {{files: string[], pids: string[][], threads: string[]}} choices
 * @property {{label: string, text: string, warning?: boolean}[]} health
 * @property {import("page/processes.js").Processes} processes
 * @property {import("page/account.js").Account} [account]
 * @property {import("page/holders.js").Holder[]} holders
 * @property {Table[]} tables
 * @property {string} opening The key of the table to show first.
 * @property {{stack: number, measure: string, who: string, evidence: string}[]} suspects
 * @property {Record<string, Timeline>} timelines By measure.
 * @property {string[]} ageBuckets
 * @property {number} [took] The milliseconds that the server worked on it.
 * @property {Stacks} stacks
 */

/** allocprof has answered that it does not have what was asked for. */
export class Missing extends Error {}

const giveUpMilliseconds = 30000;
const embedded = byID("answers") && withLists(JSON.parse(byID("answers").textContent));
const embeddedStacks = embedded && unpack(embedded.stacks);

/** @param {import("page/state.js").State} state */
export const documentQuery = ({ file, pid, thread, by }) => ({ file, pid, thread, by });

/** @param {import("page/state.js").State} state @param {string} measure */
export const changeQuery = ({ file, pid, thread, by, from, to }, measure) => ({
  file,
  pid,
  thread,
  by,
  measure,
  from,
  to,
});

/** @param {ReturnType<typeof documentQuery>} query @returns {Promise<Document>} */
export async function loadDocument(query) {
  const doc = await ask("page", query);
  for (const table of doc.tables) table.stacks = doc.stacks;
  return doc;
}

/** @param {ReturnType<typeof changeQuery>} query @returns {Promise<Table>} */
export const loadChange = (query) => ask("change", query);

/** @param {string} route @param {Record<string, string>} query */
async function ask(route, query) {
  if (embedded) {
    const file = route === "change" && embedded.filesShareATimeline ? "" : query.file || String(embedded.opening);
    const answer = embedded.answers[[route, ...Object.values({ ...query, file })].join("\n")];
    if (!answer)
      throw new Missing("This saved report does not have that view: open the profile with `allocprof view`.");
    return Object.assign(answer, { stacks: embeddedStacks });
  }
  const signal = AbortSignal.timeout(giveUpMilliseconds);
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  const { answer, stacks, missing, took } = withLists(await response.json());
  if (missing) throw new Missing(missing);
  return Object.assign(answer, { stacks: unpack(stacks), took });
}

/** Go writes an empty list as null. Lists of figures are not looked into. */
function withLists(value) {
  if (typeof value !== "object" || (Array.isArray(value) && (value[0]?.constructor !== Object || value[0].function)))
    return value;
  for (const key of Object.keys(value)) value[key] = withLists(value[key] ?? []);
  return value;
}

/** Reads the varints of `packed`: each stack's depth, and then its frames. @returns {Stacks} */
function unpack({ packed, ...stacks }) {
  const bytes = atob(packed);
  let at = 0;
  function next() {
    let number = 0;
    for (let shift = 0, byte = 0x80; byte & 0x80; shift += 7)
      number |= ((byte = bytes.charCodeAt(at++)) & 0x7f) << shift;
    return number;
  }
  const indexes = new Int32Array(bytes.length);
  const starts = new Int32Array(stacks.id.length + 1);
  for (let stack = 0, end = 0; stack < stacks.id.length; starts[++stack] = end) {
    for (let left = next(); left > 0; left--) indexes[end++] = next();
  }
  const first = new Map();
  const functionOf = stacks.frames.map((frame, index) => {
    if (!first.has(frame.function)) first.set(frame.function, index);
    return first.get(frame.function);
  });
  return { ...stacks, indexes, starts, functionOf };
}

/** @param {Stacks} stacks @param {number} stack */
export const indexesOf = ({ indexes, starts }, stack) => indexes.subarray(starts[stack], starts[stack + 1]);

/** A stack's frames, leaf first. @param {Stacks} stacks @param {number} stack */
export const framesOf = (stacks, stack) => Array.from(indexesOf(stacks, stack), (at) => stacks.frames[at]);

/** The frame that a stack is known by. @param {Stacks} stacks @param {number} stack */
export const ownerOf = (stacks, stack) => stacks.frames[indexesOf(stacks, stack)[stacks.owner[stack]]];
