// The view that lists the policies, and shows the card, scores and versions of one.

import { createButton, handleSubmit } from "./actions.js";
import { downloadFile, encodePath, loadJson, sendPut } from "./api.js";
import { findScenario, findScenarioId, formatRef, isStored, renderPlanNotice } from "./cards.js";
import { createElement, createLink, createTable, formatInterval, formatNumber, getElement, reloadView, setChildren, setOptions } from "./dom.js";
import { reportErrors } from "./errors.js";

/** The keys that the address of this view may have. */
export const QUERY_KEYS = ["policy"];

const scenarioFilter = getElement("policy-filter");
let [scenarios, listController] = [[], null];

/**
 * Show the list of policies.
 * @param {URLSearchParams} query `policy` is the reference of a policy to show in detail.
 * @param {AbortSignal} signal Aborts when the address changes.
 */
export async function showView(query, signal) {
  setChildren(getElement("policy"));
  scenarios = await loadJson("/v1/scenarios", signal);
  const ids = scenarios.map(({ id }) => id);
  setOptions(scenarioFilter, [["", "any scenario"], ...ids], ids.includes(scenarioFilter.value) ? scenarioFilter.value : "");
  scenarioFilter.onchange = reportErrors(() => showPolicyList(signal));
  await Promise.all([showPolicyList(signal), query.has("policy") && showPolicy(query.get("policy"), signal)]);
}

async function showPolicyList(viewSignal) {
  listController?.abort();
  listController = new AbortController();
  setChildren(getElement("policy-list"));
  const url = scenarioFilter.value ? encodePath`/v1/policies?scenario=${scenarioFilter.value}` : "/v1/policies";
  const cards = await loadJson(url, AbortSignal.any([viewSignal, listController.signal]));
  const rows = cards.map((card) => [
    createLink(formatRef(card), "policies", { policy: formatRef(card) }),
    card.kind, card.family ?? "all", formatPrimaryScore(card), card.description,
  ]);
  setChildren(getElement("policy-list"), createTable(["Policy", "Kind", "Family", "Score", "Description"], rows));
}

function formatPrimaryScore({ scenario, scores }) {
  const [metric] = Object.keys(findScenario(scenarios, scenario)?.objective ?? {});
  return scores?.metrics[metric] && `${metric} ${formatInterval(scores.metrics[metric])}`;
}

async function showPolicy(requestedRef, signal) {
  const card = await loadJson(encodePath`/v1/policies/${requestedRef}`, signal);
  const [ref, scenario] = [formatRef(card), findScenarioId(card, scenarios)];
  const downloads = card.formats.map((format) => createButton(`Download .${format}`, () => (
    downloadFile(encodePath`/v1/policies/${ref}/export?format=${format}`, `${ref}.${format}`)
  )));
  const links = scenario && [
    createLink("Watch it", "watch", { scenario, policy: ref }),
    card.training && createLink("Start from it", "jobs", { scenario, from: ref }),
  ];
  setChildren(
    getElement("policy"),
    createElement("h2", {}, ref),
    renderPlanNotice(card) || createElement("p", { className: "note" }, card.description),
    createElement("div", { className: "row" }, links, downloads),
    renderProvenance(card),
    renderScores(card),
    isStored(card) && (await renderVersions(card, signal)),
  );
  getElement("policy").focus();
}

function renderProvenance({ scenario, params, training }) {
  const formatParams = (values) => Object.entries(values).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ");
  const rows = [
    ["Scenario", scenario],
    ["Required parameters", formatParams(params)],
    ["Algorithm", training && `${training.algo}, seed ${training.seed}`],
    ["Started from", training?.started_from],
    ["Cost", training && `${formatNumber(training.cost.wall_s, 3)} s, ${formatNumber(training.cost.simulated_steps)} simulated steps`],
  ].filter(([, value]) => value);
  return rows.length > 0 && createTable(rows.map(([name]) => name), [rows.map(([, value]) => value)]);
}

function renderScores(card) {
  if (!card.scores) return null;
  const rows = Object.entries(card.scores.metrics).map(([name, value]) => [name, formatInterval(value)]);
  return [createElement("h3", {}, `Scores on ${card.scores.seeds.length} seeds not used in training`), createTable(["Metric", "Mean ± 95% interval"], rows)];
}

async function renderVersions(card, signal) {
  const url = encodePath`/v1/policies/${card.name}`;
  const [cards, aliases] = await Promise.all([loadJson(`${url}/versions`, signal), loadJson(`${url}/aliases`, signal)]);
  const rows = cards.map((versionCard) => [
    createLink(formatRef(versionCard), "policies", { policy: formatRef(versionCard) }),
    formatPrimaryScore(versionCard),
    Object.keys(aliases).filter((alias) => aliases[alias] === versionCard.version).join(", "),
  ]);
  const aliasField = createElement("input", { value: "production", required: true });
  const form = createElement("form", { className: "row" }, createElement("label", {}, "Alias", aliasField), createElement("button", {}, `Assign to ${formatRef(card)}`));
  handleSubmit(form, async () => {
    await sendPut(url + encodePath`/aliases/${aliasField.value}`, { version: card.version });
    if (!signal.aborted) reloadView("policies", { policy: formatRef(card) });
  });
  return [createElement("h3", {}, "Versions"), createTable(["Version", "Score", "Aliases"], rows), createElement("p"), form];
}
