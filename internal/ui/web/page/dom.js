// Builds elements. Names from a profile only ever become text nodes and attribute values.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @param {Element} element
 * @param {Record<string, any>} attributes `sets` is the change of state that a click makes.
 * @param {(Child | Child[])[]} children
 */
function populate(element, { sets, style, ...attributes }, children) {
  if (sets) element.setAttribute("data-sets", JSON.stringify(sets));
  // The content security policy forbids the attribute, but not the object.
  Object.assign(/** @type {HTMLElement} */ (element).style, style);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(.../** @type {Node[]} */ (children.flat().filter(Boolean)));
  return element;
}

/** @type {(tag: string, attributes?: Record<string, any>, ...children: (Child | Child[])[]) => Element} */
export const html = (tag, attributes = {}, ...children) => populate(document.createElement(tag), attributes, children);

/** @type {typeof html} */
export const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byID = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Replaces an element's contents unless they are unchanged, and keeps the keyboard's focus,
 * so that a live refresh does not disturb the reader.
 * @param {string} id
 * @param {...(Child | Child[])} children
 */
export function fill(id, ...children) {
  const element = byID(id);
  const next = populate(/** @type {Element} */ (element.cloneNode()), {}, children);
  if (next.isEqualNode(element)) return;
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  element.replaceChildren(...next.childNodes);
  if (focused) byID(focused)?.focus({ preventScroll: true });
}

/** @param {string} title @param {string} advice */
export const emptyState = (title, advice) =>
  html("div", { class: "empty" }, html("strong", {}, title), html("p", {}, advice));

/** @param {string} title @param {...(Child | Child[])} rest */
export const heading = (title, ...rest) => html("div", { class: "heading" }, html("h2", {}, title), ...rest);

/**
 * A drop-down list that sets one key of the state.
 * @param {string} key @param {string} label @param {string} chosen @param {string[][]} options Values and their text.
 */
export const chooser = (key, label, chosen, options) =>
  html(
    "select",
    { id: "choose-" + key, name: key, "aria-label": label },
    options.map(([value, text]) => html("option", { value, selected: value === chosen && "" }, text)),
  );
