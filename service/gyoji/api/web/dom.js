// Helpers that build DOM nodes, addresses and number texts.
// Strings only ever become text nodes, so user input is never parsed as HTML.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child Falsy values except 0 are skipped. */

const flattenChildren = (children) => children.flat().filter((child) => child || child === 0);

/**
 * Return the element whose id is `id`.
 * @param {string} id
 */
export const getElement = (id) => document.getElementById(id);

/**
 * Return a new element.
 * @param {string} tag
 * @param {object} [properties] Assigned to the element.
 * @param {...Child} children
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...flattenChildren(children));
  return element;
}

/**
 * Replace the content of `element` with `children`, and hide it if there are none.
 * @param {HTMLElement} element
 * @param {...Child} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  element.hidden = !element.hasChildNodes();
}

/**
 * Return a table with one header row.
 * @param {Child[]} headers
 * @param {Child[][]} rows
 */
export function createTable(headers, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  const body = createElement("tbody", {}, rows.map((row) => createRow("td", row)));
  return createElement("table", {}, createElement("thead", {}, createRow("th", headers)), body);
}

/**
 * Replace the options of a `<select>` or `<datalist>`.
 * @param {HTMLSelectElement | HTMLDataListElement} select
 * @param {(string | [string, string])[]} options Values, or pairs of a value and its label.
 * @param {string | null} [selectedValue] If it is none of the values, no option is selected.
 */
export function setOptions(select, options, selectedValue) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  select.replaceChildren(...pairs.map(([value, label]) => new Option(label, value)));
  if (selectedValue !== undefined) select.value = selectedValue;
}

/**
 * Return the URL fragment `#view?query`.
 * @param {string} view
 * @param {Record<string, string>} query
 */
export const formatAddress = (view, query) => `#${view}?${new URLSearchParams(query)}`;

/**
 * Return a link, labelled `text`, that opens `view` with `query`.
 * @param {string} text
 * @param {string} view
 * @param {Record<string, string>} query
 */
export const createLink = (text, view, query) => createElement("a", { href: formatAddress(view, query) }, text);

/**
 * Load `view` with `query`, even if that is the current address. Does nothing if the user has left the view.
 * @param {string} view
 * @param {Record<string, string>} query
 */
export function reloadView(view, query) {
  if (getElement(view).hidden) return;
  const address = formatAddress(view, query);
  if (address !== location.hash) history.pushState(null, "", address);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/**
 * Return `value` as text, or undefined if it is missing.
 * @param {number | null | undefined} value
 * @param {number} [digits] The significant digits below 1,000. Larger values get 6.
 */
export const formatNumber = (value, digits = 4) =>
  value?.toLocaleString("en", { maximumSignificantDigits: Math.abs(value) < 1000 ? digits : 6 });

/**
 * Return a confidence `interval` as "mean ± half-width", or only its mean if it has no width.
 * @param {{mean: number, high?: number}} interval
 */
export function formatInterval({ mean, high }) {
  return high > mean ? `${formatNumber(mean)} ± ${formatNumber(high - mean, 2)}` : formatNumber(mean);
}
