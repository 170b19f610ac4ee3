// The entry point and router: shows the view that the URL fragment names, as in #watch?scenario=…

import { getElement } from "./dom.js";
import { reportErrors } from "./errors.js";
import * as jobs from "./jobs.js";
import * as policies from "./policies.js";
import * as upload from "./upload.js";
import * as watch from "./watch.js";

const views = new Map(Object.entries({ watch, upload, jobs, policies }));
// Aborted at each change of address, so that no late response reaches the next view.
let viewController = null;

function checkQuery(query, validKeys) {
  for (const key of query.keys()) {
    if (!validKeys.includes(key)) throw new Error(`Unknown key '${key}' in the address; this view takes ${validKeys.join(", ")}.`);
    if (query.getAll(key).length > 1) throw new Error(`The address has '${key}' more than once.`);
  }
}

const routeToAddress = reportErrors(() => {
  viewController?.abort();
  viewController = new AbortController();
  const [, requestedName, queryString] = location.hash.match(/^#?([^?]*)(.*)$/);
  const [viewName, query] = [requestedName || "watch", new URLSearchParams(queryString)];
  try {
    if (!views.has(viewName)) throw new Error(`Unknown view '${viewName}'; the views are ${[...views.keys()].join(", ")}.`);
    checkQuery(query, views.get(viewName).QUERY_KEYS);
  } catch (error) {
    selectView(null);
    throw error;
  }
  selectView(viewName);
  return views.get(viewName).showView(query, viewController.signal);
});

function selectView(viewName) {
  for (const name of views.keys()) {
    getElement(name).hidden = name !== viewName;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === viewName ? "page" : null;
  }
  scrollTo(0, 0);
}

addEventListener("hashchange", routeToAddress);
addEventListener("pagehide", () => viewController.abort());
addEventListener("pageshow", (event) => event.persisted && routeToAddress());
routeToAddress();
