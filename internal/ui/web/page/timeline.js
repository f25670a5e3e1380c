// The heap over time, by its top functions. Choosing two moments on it shows what changed between them.

import { byID, fill, html, svg } from "page/dom.js";
import * as format from "page/format.js";
import { setState } from "page/state.js";

/** @typedef {import("page/document.js").Timeline} Timeline */
/** @typedef {{name: string, colour: string, bytes: number[], searchable?: boolean}} Layer */

const plot = { left: 62, right: 16, top: 14, height: 112, bottom: 22 };
const card = byID("timeline");
const sliders = /** @type {HTMLInputElement[]} */ ([byID("moment-from"), byID("moment-to")]);

/** `xs` has the place of each moment. @type {{view: import("page/view.js").View, timeline: Timeline, xs: number[]}} */
let shown;
/** The IDs of the moments under the pointer, when it went down and now. @type {string[] | undefined} */
let drag;

/** @param {import("page/view.js").View} view */
export function renderTimeline(view) {
  const { doc, state, timed } = view;
  const timeline = doc.timelines[timed];
  card.hidden = !timeline;
  if (!timeline) return;
  const title = timed === "live" ? "Live heap" : "Resident memory";
  const { ids, times, offered } = timeline;
  const width = card.clientWidth - plot.left - plot.right;
  // Files may have no times, or equal ones.
  const byTime = times.every((time, moment) => time > (times[moment - 1] ?? 0)) || timeline.names.length === 0;
  const places = byTime ? times : [...times.keys()];
  const xs = places.map((at) => plot.left + ((at - places[0]) / (places.at(-1) - places[0] || 1)) * width);
  shown = { view, timeline, xs };

  const chosen = (drag ?? [state.from, state.to]).map((id) => ids.indexOf(id)).filter((moment) => moment >= 0);
  const advice = ["Click two moments, or drag, to see what changed", "Now choose the second moment", ""][chosen.length];
  const limited = offered.length < ids.length && "This saved report compares only the moments that have a dot";
  fill("timeline-title", title);
  fill("timeline-advice", [advice, limited].filter(Boolean).join(". "));
  fill(
    "timeline-tools",
    html("button", { id: "first-to-last", sets: comparison(ids[offered[0]], ids[offered.at(-1)]) }, "First to last"),
    state.from &&
      html("button", { id: "clear-moments", sets: { from: "", to: "", measure: state.of, of: "" } }, "Clear"),
  );
  placeSliders([state.from, state.to]);

  const layers = layersOf(timeline);
  const dot = (moment) => svg("circle", { class: "dot", cx: xs[moment], cy: plot.top + plot.height, r: 2.5 });
  fill(
    "timeline-plot",
    svg(
      "svg",
      { height: plot.top + plot.height + plot.bottom, role: "img", "aria-label": title + " over time" },
      areas(layers, xs),
      timeline.names.length > 0 ? fileAxis(timeline, xs, width) : timeAxis(times, width),
      (limited || timeline.names.length > 0) && offered.map(dot),
      timeline.exits.map(({ moment, text }) => exitMark(xs[moment], text)),
      selection(chosen.map((moment) => xs[moment])),
    ),
    html("div", { class: "legend" }, layers.map(legendEntry), exitsEntry(timeline)),
  );
}

/** The sliders are changed in place, so that they keep the focus. @param {string[]} chosen */
function placeSliders(chosen) {
  const { ids, times, names, offered } = shown.timeline;
  sliders.forEach((slider, side) => {
    const found = offered.indexOf(ids.indexOf(chosen[side]));
    const step = found >= 0 ? found : side * (offered.length - 1);
    Object.assign(slider, { max: offered.length - 1, value: step });
    slider.ariaValueText = names[offered[step]] ?? format.moment(times[offered[step]], times);
  });
}

/** @param {Timeline} timeline @returns {Layer[]} */
function layersOf({ series, total, left }) {
  const others = total.map((bytes, moment) => series.reduce((rest, one) => rest - one.bytes[moment], bytes));
  return [
    ...series.map((one, rank) => ({ ...one, colour: "series-" + rank, searchable: true })),
    others.some((bytes) => bytes > series.length) && { name: "other stacks", colour: "series-other", bytes: others },
    left.some(Boolean) && { name: "left at an exit", colour: "series-left", bytes: left },
  ].filter(Boolean);
}

/** @param {Layer[]} layers @param {number[]} xs */
function areas(layers, xs) {
  const edges = [xs.map(() => 0)];
  for (const layer of layers) edges.push(edges.at(-1).map((below, moment) => below + layer.bytes[moment]));
  const highest = Math.max(1024, ...edges.at(-1));
  const step = 2 ** Math.ceil(Math.log2(highest / 4));
  const ceiling = Math.ceil(highest / step) * step;
  const y = (bytes) => plot.top + plot.height * (1 - Math.max(bytes, 0) / ceiling);
  const points = (edge) => edge.map((bytes, moment) => `${xs[moment].toFixed(1)},${y(bytes).toFixed(1)}`);

  const shapes = [];
  for (let bytes = 0; bytes <= ceiling; bytes += step) {
    shapes.push(
      svg("line", { class: "grid", x1: plot.left, x2: xs.at(-1), y1: y(bytes), y2: y(bytes) }),
      svg("text", { x: plot.left - 8, y: y(bytes) + 4, "text-anchor": "end" }, format.bytes(bytes)),
    );
  }
  layers.forEach(({ name, colour }, index) => {
    const outline = [...points(edges[index + 1]), ...points(edges[index]).reverse()];
    shapes.push(svg("polygon", { class: colour, points: outline.join(" ") }, svg("title", {}, name)));
  });
  return shapes;
}

/** @param {number} x @param {string} anchor @param {string} text */
const axisLabel = (x, anchor, text) =>
  svg("text", { class: "axis", x, y: plot.top + plot.height + 16, "text-anchor": anchor }, text);

/** @param {number[]} times @param {number} width */
function timeAxis(times, width) {
  const span = times.at(-1) - times[0];
  const steps = Math.max(1, Math.floor(Math.min(width / 180, span / 1000)));
  return Array.from({ length: steps + 1 }, (_, step) =>
    axisLabel(
      plot.left + (width * step) / steps,
      step === 0 ? "start" : step === steps ? "end" : "middle",
      format.moment(times[0] + (span * step) / steps, times),
    ),
  );
}

/** Names the first file and the last, with their times if there is room. @param {Timeline} timeline @param {number[]} xs @param {number} width */
function fileAxis({ names, times }, xs, width) {
  const room = Math.floor(width / 2 / 6.5);
  const label = (moment) => {
    const text = names.at(moment) + (times.at(moment) > 0 ? ", " + format.moment(times.at(moment), times) : "");
    return text.length <= room ? text : names.at(moment).slice(-room);
  };
  return [axisLabel(xs[0], "start", label(0)), axisLabel(xs.at(-1), "end", label(-1))];
}

/** @param {number} x @param {string} text */
const exitMark = (x, text) =>
  svg(
    "path",
    { class: "exit", d: `M${x},${plot.top + plot.height} V${plot.top} l-4,-8 h8 l-4,8` },
    svg("title", {}, text),
  );

/** @param {Timeline} timeline */
const exitsEntry = ({ exits }) =>
  exits.length > 0 &&
  html("span", { id: "exits", class: "quiet" }, "▼ " + (exits.length > 1 ? "exits" : exits[0].text));

/** @param {number[]} xs */
function selection(xs) {
  const [y1, y2] = [plot.top, plot.top + plot.height];
  const [x, width] = [Math.min(...xs), Math.abs(xs[1] - xs[0])];
  return [
    xs.length === 2 && svg("rect", { class: "chosen", x, width, y: y1, height: plot.height }),
    ...xs.map((at) => svg("line", { class: "moment", x1: at, x2: at, y1, y2 })),
  ];
}

/** @param {Layer} layer */
const legendEntry = ({ name, colour, searchable }) =>
  html(
    searchable ? "button" : "span",
    { id: "legend-" + colour, title: name, sets: searchable && { search: name } },
    html("span", { class: "swatch " + colour }),
    html("code", {}, name),
  );

/** The state that compares two moments. @param {string} a @param {string} b */
function comparison(a, b) {
  const { timeline, view } = shown;
  const [from, to] = timeline.ids.indexOf(a) < timeline.ids.indexOf(b) ? [a, b] : [b, a];
  return { from, to, measure: "change", of: view.timed === "live" ? "" : view.timed, zoom: "" };
}

/** The ID of the nearest moment that can be chosen. @param {PointerEvent} event */
function momentUnder(event) {
  const { timeline, xs } = shown;
  const x = event.clientX - card.getBoundingClientRect().left - card.clientLeft;
  return timeline.ids[timeline.offered.reduce((a, b) => (Math.abs(xs[b] - x) < Math.abs(xs[a] - x) ? b : a))];
}

card.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !(event.target instanceof SVGElement)) return;
  drag = [momentUnder(event), momentUnder(event)];
  card.setPointerCapture(event.pointerId);
});

card.addEventListener("pointermove", (event) => {
  if (!drag || drag[1] === momentUnder(event)) return;
  drag[1] = momentUnder(event);
  renderTimeline(shown.view);
});

card.addEventListener("pointerup", (event) => {
  if (!drag) return;
  const [{ from, to }, pressed, released] = [shown.view.state, drag[0], momentUnder(event)];
  drag = undefined;
  if (pressed !== released) setState(comparison(pressed, released));
  else if (shown.timeline.ids.includes(from) && !to && from !== pressed) setState(comparison(from, pressed), from);
  else setState({ from: pressed, to: "" }, pressed);
});

card.addEventListener("lostpointercapture", () => (drag = undefined));

card.addEventListener("input", ({ target }) => {
  const { ids, offered } = shown.timeline;
  // Each slider stops a step short of the other, or they would trade places under the keys.
  const [from, to] = sliders.map(({ value }) => Number(value));
  const steps = target === sliders[0] ? [Math.min(from, to - 1), to] : [from, Math.max(to, from + 1)];
  const chosen = steps.map((step) => ids[offered[step]]);
  placeSliders(chosen);
  setState(comparison(chosen[0], chosen[1]), "slider");
});
