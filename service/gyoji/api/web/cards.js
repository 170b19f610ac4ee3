// Looking up scenarios and policy cards, and the formatting of cards that several views share.

import { encodePath, loadJson } from "./api.js";
import { createElement } from "./dom.js";

/** @typedef {object} Card The response of `GET /v1/policies/{ref}`. */
/** @typedef {object} Scenario An entry of `GET /v1/scenarios`. */

/**
 * Return whether the policy of `card` is in the user's store, and so can have several versions.
 * @param {Card} card
 */
export const isStored = ({ kind }) => ["trained", "uploaded"].includes(kind);

/**
 * Return the reference that always resolves to the version of `card`.
 * @param {Card} card
 */
export const formatRef = ({ name, version }) => (version ? `${name}@${version}` : name);

/**
 * Return the label of `card`. A built-in policy has a single version, so its name is enough.
 * @param {Card} card
 */
export const formatPolicyLabel = (card) => (isStored(card) ? formatRef(card) : card.name);

/**
 * Return whether the policy of `card` is for the family of `scenario`, or for every family.
 * @param {Card} card
 * @param {Scenario} scenario
 */
export const isCompatible = ({ family }, scenario) => family === null || family === scenario.family;

/**
 * Return the id of the scenario that `card` names, or else of the first compatible one in `scenarios`, if any.
 * @param {Card} card
 * @param {Scenario[]} scenarios
 */
export const findScenarioId = (card, scenarios) => card.scenario ?? scenarios.find((scenario) => isCompatible(card, scenario))?.id;

/**
 * Return the entry of `scenarios` with `id`, or undefined.
 * @param {Scenario[]} scenarios
 * @param {string} id
 */
export const findScenario = (scenarios, id) => scenarios.find((scenario) => scenario.id === id);

/**
 * Return the entry of `scenarios` with `id`.
 * @param {Scenario[]} scenarios
 * @param {string} id
 * @throws {Error} If there is none.
 */
export function getScenario(scenarios, id) {
  const scenario = findScenario(scenarios, id);
  if (!scenario) throw new Error(`Unknown scenario '${id}'. Select one from the list.`);
  return scenario;
}

/**
 * Resolve to the card of `ref`. Rejects if there is none, or if it is incompatible with `scenario`.
 * @param {string} ref
 * @param {Scenario} scenario
 * @param {AbortSignal} signal
 */
export async function loadCompatibleCard(ref, scenario, signal) {
  const card = await loadJson(encodePath`/v1/policies/${ref}`, signal);
  if (isCompatible(card, scenario)) return card;
  throw new Error(`Policy '${ref}' is for ${card.family} scenarios, and is incompatible with '${scenario.id}'.`);
}

/**
 * Return a notice if `card` is from a timing plan search that found no improvement, and otherwise false.
 * @param {Card} card
 */
export const renderPlanNotice = (card) => card.improved === false && createElement("p", { className: "notice" }, card.description);
