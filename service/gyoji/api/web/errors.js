// The error banner. Each source has its own entry, so a successful poll does not hide a failed action.

import { createElement, getElement, setChildren } from "./dom.js";

const messagesBySource = new Map();

function renderBanner() {
  const messages = [...new Set(messagesBySource.values())];
  const banner = getElement("error-banner");
  // A screen reader announces every change to an alert, so an unchanged banner is left alone.
  if (banner.textContent !== messages.join("")) setChildren(banner, messages.map((message) => createElement("div", {}, message)));
}

/**
 * Show or remove an entry of the banner. An `AbortError` is ignored.
 * @param {Error | null} error Null removes the entry.
 * @param {string | symbol} [source] Identifies the entry.
 */
export function showError(error, source = "action") {
  if (error?.name === "AbortError") return;
  if (error) messagesBySource.set(source, error.message);
  else messagesBySource.delete(source);
  renderBanner();
}

/**
 * Return an event handler that clears the last action's error, runs `action`, and shows any error that it throws.
 * @param {(event?: Event) => unknown} action
 */
export const reportErrors = (action) => async (event) => {
  showError(null);
  try {
    await action(event);
  } catch (error) {
    showError(error);
  }
};
