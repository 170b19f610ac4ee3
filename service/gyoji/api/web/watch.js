// The view that runs two policies side by side on one seed. The playback always matches the form.

import { encodePath, loadJson } from "./api.js";
import { findScenarioId, formatPolicyLabel, getScenario, loadCompatibleCard } from "./cards.js";
import { formatAddress, getElement, reloadView, setOptions } from "./dom.js";
import { reportErrors } from "./errors.js";
import { parseValue, readParameters, renderParameterFields, writeParameters } from "./parameters.js";
import { clearPlayback, Playback } from "./playback.js";
import { Player } from "./player.js";

/** The keys that the address of this view may have. */
export const QUERY_KEYS = ["scenario", "policy", "left", "seed", "params"];

const form = getElement("watch-form");
const { scenario: scenarioField, left: leftField, right: rightField, seed: seedField } = form.elements;
const cardsByLabel = new Map();
let [playback, envsDeleted] = [null, null];

/**
 * Fill in the form from `query`, and start the playback.
 * @param {URLSearchParams} query `left` and `policy` are the two policies; `params` is a JSON object.
 * @param {AbortSignal} signal Aborts when the address changes.
 */
export async function showView(query, signal) {
  signal.addEventListener("abort", stopPlayback);
  for (const field of [leftField, rightField]) setOptions(field, []);
  renderParameterFields(form, { properties: {} });
  getElement("watch-description").textContent = "Parameters";
  seedField.value = query.get("seed") ?? seedField.defaultValue;

  const scenarios = await loadJson("/v1/scenarios", signal);
  const previousId = scenarioField.value;
  setOptions(scenarioField, scenarios.map(({ id }) => id), query.get("scenario"));
  if (!query.has("scenario")) {
    scenarioField.value = await selectDefaultScenario(query, scenarios, previousId, signal);
    // Back and Forward must return to this scenario, whichever is selected by then.
    history.replaceState(null, "", formatAddress("watch", { scenario: scenarioField.value, ...Object.fromEntries(query) }));
  }
  const scenario = getScenario(scenarios, query.get("scenario") ?? scenarioField.value);
  const compatibleCards = await loadJson(encodePath`/v1/policies?scenario=${scenario.id}`, signal);
  getElement("watch-description").textContent = `Parameters · ${scenario.description}`;
  renderParameterFields(form, scenario.params_schema);
  await selectPolicies(query, scenario, compatibleCards, signal);
  applyEpisodeQuery(query);
  await restartPlayback();
}

/** Return the id of the scenario of the policy in `query`, or else `previousId`, or else the featured scenario's. */
async function selectDefaultScenario(query, scenarios, previousId, signal) {
  const candidates = [...scenarios.filter(({ id }) => id === previousId), ...scenarios.filter(({ featured }) => featured), ...scenarios];
  const ref = query.get("policy") ?? query.get("left");
  if (ref === null) return candidates[0].id;
  const card = await loadJson(encodePath`/v1/policies/${ref}`, signal);
  return getScenario(scenarios, findScenarioId(card, candidates) ?? candidates[0].id).id;
}

/** List `compatibleCards` and the versions that `query` names. A side whose policy is invalid stays unselected. */
async function selectPolicies(query, scenario, compatibleCards, signal) {
  const defaultCard = compatibleCards.find(({ kind }) => kind === "shipped") ?? compatibleCards.findLast(({ kind }) => kind === "baseline");
  const refs = [query.get("left") ?? "uncontrolled", query.get("policy") ?? defaultCard.name];
  const outcomes = await Promise.allSettled(refs.map((ref) => (
    compatibleCards.find((card) => formatPolicyLabel(card) === ref) ?? loadCompatibleCard(ref, scenario, signal)
  )));
  signal.throwIfAborted();
  const selectedCards = outcomes.map(({ value }) => value);
  cardsByLabel.clear();
  for (const card of [...compatibleCards, ...selectedCards.filter(Boolean)]) cardsByLabel.set(formatPolicyLabel(card), card);
  [leftField, rightField].forEach((field, index) => (
    setOptions(field, [...cardsByLabel.keys()], selectedCards[index] ? formatPolicyLabel(selectedCards[index]) : null)
  ));
  const failure = outcomes.find(({ status }) => status === "rejected");
  if (failure) throw failure.reason;
}

function applyEpisodeQuery(query) {
  const params = parseValue(query.get("params") ?? "{}");
  if (Object.getPrototypeOf(params ?? 0) !== Object.prototype) throw new Error(`params: '${query.get("params")}' is not a JSON object.`);
  writeParameters(form, params);
  if (!seedField.validity.valid) throw new Error(`seed: '${query.get("seed") ?? seedField.value}' is not an integer from ${seedField.min} to ${seedField.max}.`);
}

function stopPlayback() {
  if (playback) envsDeleted = playback.stopPlayback();
  playback = null;
  clearPlayback();
}

function restartPlayback() {
  stopPlayback();
  const episode = { scenario: scenarioField.value, params: readParameters(form), seed: seedField.valueAsNumber };
  playback = new Playback([leftField, rightField].map(({ value }) => new Player(cardsByLabel.get(value), episode)));
  setPaused(false);
  return playback.startPlayback(envsDeleted);
}

/** Write the form's values to the address, and restart the playback with them. */
const applyForm = reportErrors(() => {
  if (getElement("watch").hidden) return; // Leaving the view blurs an edited field, which fires `change`.
  // Enter fires both `change` and `submit`. An edit stops the playback, so one that is loading is current.
  if (playback?.isLoading || !form.checkValidity()) return;
  const query = { scenario: scenarioField.value, policy: rightField.value, left: leftField.value, seed: seedField.value };
  const params = readParameters(form);
  if (Object.keys(params).length) query.params = JSON.stringify(params);
  history.replaceState(null, "", formatAddress("watch", query));
  return restartPlayback();
});

function setPaused(isPaused) {
  if (playback) playback.isPaused = isPaused;
  getElement("pause").textContent = isPaused ? "Play" : "Pause";
}

form.oninput = ({ target }) => {
  if (target !== getElement("speed")) stopPlayback();
};
form.onchange = ({ target }) => {
  if (target === scenarioField) reloadView("watch", { scenario: scenarioField.value, ...(seedField.validity.valid && { seed: seedField.value }) });
  else if (target !== getElement("speed")) applyForm();
};
form.onsubmit = (event) => {
  event.preventDefault();
  applyForm();
};
getElement("pause").onclick = () => setPaused(!playback?.isPaused);
document.addEventListener("keydown", (event) => {
  if (event.key === " " && event.target.matches("body, canvas") && !getElement("watch").hidden) {
    event.preventDefault();
    getElement("pause").click();
  }
});
