// Writes figures as the terminal does.

const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** It rounds as human.Bytes does. @param {number} n */
export function bytes(n) {
  const size = Math.round(Math.abs(n));
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  const tenths = Math.round(scaled * 10) / 10;
  return `${n <= -0.5 ? "-" : ""}${power > 0 && tenths < 10 ? tenths.toFixed(1) : Math.round(scaled)} ${units[power]}`;
}

/** @param {number} n */
export const signedBytes = (n) => (n >= 0.5 ? "+" : "") + bytes(n);

/** Some bytes of a table. @param {import("page/document.js").Table} table @param {number} n */
export const amount = ({ signed }, n) => (signed ? signedBytes(n) : bytes(n));

/**
 * One of Go's figures, with its mark if it is only an estimate or within the noise.
 * @param {import("page/document.js").Table} table @param {import("page/document.js").Figures} figures @param {number} at
 */
export const figure = (table, figures, at) => (figures.noise[at] ? "~ " : "") + amount(table, figures.bytes[at]);

/** @param {number} margin */
export const interval = (margin) => "± " + bytes(margin);

/** @param {number} n */
export const count = (n) => String(Math.round(n)).replace(/\B(?=(\d{3})+$)/g, ",");

/** @param {number} n @param {string} one @param {string} many */
export const plural = (n, one, many = one + "s") => `${count(n)} ${Math.round(n) === 1 ? one : many}`;

/** @param {number} share */
export const percent = (share) => (100 * share).toFixed(1) + "%";

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 60) return `${seconds}s`;
  if (seconds >= 86400) return `${Math.floor(seconds / 86400)}d${Math.floor(seconds / 3600) % 24}h`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m${seconds % 60}s`;
  return `${Math.floor(seconds / 3600)}h${Math.floor(seconds / 60) % 60}m`;
}

/** @param {number} milliseconds */
export const clock = (milliseconds) => new Date(milliseconds).toLocaleTimeString("en-GB");

/** A time, with its date unless all of `times` are on one day. @param {number} time @param {number[]} times */
export function moment(time, times) {
  const day = (at) => new Date(at).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  return day(times[0]) === day(times.at(-1)) ? clock(time) : `${day(time)} ${clock(time)}`;
}

/** Adds a change's two times, which only the browser has in the reader's zone. @param {string} text @param {{times?: number[]}} table */
export const withTimes = (text, { times }) =>
  [text, times && `${moment(times[0], times)} to ${moment(times[1], times)}`].filter(Boolean).join(", ");

/** Where a frame's code is, briefly. @param {import("page/document.js").Frame} frame */
export function place({ function: symbol, file, line, module }) {
  if (!file && symbol.includes("+0x")) return "";
  const name = (file || module || "").split("/").pop();
  return file && line ? `${name}:${line}` : name;
}
