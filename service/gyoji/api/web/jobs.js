// The view that submits training and evaluation jobs, and shows their progress and results.

import { createButton, handleSubmit } from "./actions.js";
import { downloadFile, encodePath, loadJson, pollUntilAborted, sendDelete, sendGet, sendPost } from "./api.js";
import { findScenario, formatRef, getScenario, isCompatible, isStored, loadCompatibleCard, renderPlanNotice } from "./cards.js";
import { drawLineChart } from "./charts.js";
import { createElement, createLink, createTable, formatInterval, getElement, reloadView, setChildren, setOptions } from "./dom.js";
import { readParameters, renderParameterFields } from "./parameters.js";

/** The keys that the address of this view may have. */
export const QUERY_KEYS = ["job", "scenario", "from"];

const MAX_LISTED_JOBS = 50;
const SCRATCH_OPTION = ["", "scratch"];
const form = getElement("job-form");
const renderedStateById = new Map();
let [scenarios, parametersScenarioId, trainedRefs] = [[], null, null];

/**
 * Show the job form, and poll the job list until `signal` aborts.
 * @param {URLSearchParams} query `job` selects a job; `scenario` and `from` preset the form.
 * @param {AbortSignal} signal Aborts when the address changes.
 */
export async function showView(query, signal) {
  getElement("job").hidden = true;
  trainedRefs = null;
  scenarios = await loadJson("/v1/scenarios", signal);
  pollUntilAborted(() => refreshJobs(query.get("job"), signal), signal);
  await showForm(query, signal);
}

async function showForm(query, signal) {
  const { scenario: scenarioField, from: fromField } = form.elements;
  const defaultScenario = findScenario(scenarios, scenarioField.value) ?? scenarios.find(({ featured }) => featured) ?? scenarios[0];
  const scenarioId = query.get("scenario") ?? defaultScenario.id;
  setOptions(scenarioField, scenarios.map(({ id }) => id), scenarioId);
  const keepsSelection = scenarioId === parametersScenarioId && !query.has("scenario") && fromField.selectedIndex >= 0;
  // With no selection, the form cannot be submitted from scratch instead of from the requested policy.
  if (query.has("from") || !keepsSelection) setOptions(fromField, [SCRATCH_OPTION], query.has("from") ? null : "");
  const scenario = getScenario(scenarios, scenarioId);
  if (scenario.id !== parametersScenarioId) renderParameterFields(form, scenario.params_schema);
  parametersScenarioId = scenario.id;
  setOptions(getElement("algos"), scenario.algos);
  const refs = await updateStartOptions(scenario, signal);
  if (!query.has("from")) return;
  const ref = formatRef(await loadCompatibleCard(query.get("from"), scenario, signal));
  setOptions(fromField, [SCRATCH_OPTION, ...new Set([...refs, ref])], ref);
}

/** List and return every version from which training on `scenario` can start. The selection is kept. */
async function updateStartOptions(scenario, signal) {
  const latestCards = await loadJson(encodePath`/v1/policies?scenario=${scenario.id}`, signal);
  const versionLists = await Promise.all(latestCards.map((card) => (
    // A damaged older version must not hide the newest.
    isStored(card) && card.version > 1 ? sendGet(encodePath`/v1/policies/${card.name}/versions`, { signal }).catch(() => [card]) : [card]
  )));
  signal.throwIfAborted();
  const cards = versionLists.flatMap((versions) => versions.toReversed());
  const refs = cards.filter((card) => card.training && isCompatible(card, scenario)).map(formatRef);
  const fromField = form.elements.from;
  setOptions(fromField, [SCRATCH_OPTION, ...refs], fromField.selectedIndex < 0 ? null : fromField.value);
  return refs;
}

/** Update the list, and the details of the job with `selectedId` or else the newest. */
async function refreshJobs(selectedId, signal) {
  const jobs = (await loadJson("/v1/jobs", signal)).slice(0, MAX_LISTED_JOBS);
  renderIfChanged("job-list", jobs.map(({ id, status }) => [id, status]), () => renderJobList(jobs));
  const id = selectedId ?? jobs[0]?.id;
  let job = null;
  try {
    job = id && (await loadJson(encodePath`/v1/jobs/${id}`, signal));
  } finally {
    if (!signal.aborted) getElement("job").hidden = !job;
  }
  if (job) showJob(job);
  const [previousRefs, scenario] = [trainedRefs, findScenario(scenarios, form.elements.scenario.value)];
  trainedRefs = jobs.map(({ policy }) => policy).filter(Boolean).join();
  if (scenario && previousRefs !== null && previousRefs !== trainedRefs) await updateStartOptions(scenario, signal);
}

/** Render the element `id` only if `state` has changed, since rendering removes the keyboard focus. */
function renderIfChanged(id, state, renderChildren) {
  const key = JSON.stringify(state);
  if (renderedStateById.get(id) !== key) setChildren(getElement(id), renderChildren());
  renderedStateById.set(id, key);
}

const renderStatus = ({ status }) => createElement("span", { className: status }, status);

function renderJobList(jobs) {
  const rows = jobs.map((job) => [
    createLink(job.id, "jobs", { job: job.id }), job.kind, job.scenario, renderStatus(job), job.policy,
    new Date(job.created).toLocaleString(),
  ]);
  return rows.length > 0 && createTable(["Job", "Kind", "Scenario", "Status", "Policy", "Submitted"], rows);
}

function showJob(job) {
  renderIfChanged("job-details", [job.id, job.status, job.error], () => renderJobDetails(job));
  getElement("job-details").querySelector("progress").value = job.fraction;
  const curve = job.progress?.curve ?? [];
  getElement("job-curve").hidden = !curve.length;
  if (!curve.length) return;
  const [metric] = Object.keys(findScenario(scenarios, job.scenario)?.objective ?? curve[0].metrics);
  const line = { name: metric, x: curve.map((point) => point.decisions), y: curve.map((point) => point.metrics[metric]) };
  const labels = { title: `${metric} on the validation seeds`, xLabel: "Decisions", mode: "lines+markers" };
  drawLineChart(getElement("job-curve"), labels, [{ ...line, color: "#2457d6" }]);
}

function renderJobDetails(job) {
  const url = encodePath`/v1/jobs/${job.id}`;
  const results = job.result?.results;
  const actions = [
    ["queued", "running"].includes(job.status) && createButton("Cancel", () => sendDelete(url)),
    ["failed", "cancelled"].includes(job.status) && createButton("Resume", () => sendPost(`${url}/resume`)),
    job.policy && createLink(`See ${job.policy}`, "policies", { policy: job.policy }),
    results && createButton("Download the report", () => downloadFile(`${url}/report`, `${job.scenario}.html`)),
    Object.keys(results ?? {}).length > 0 && createButton("Download the episodes", () => downloadFile(`${url}/episodes.csv`, `${job.scenario}.csv`)),
    Object.values(results ?? {})[0]?.approaches?.length > 0 &&
      createButton("Download the approaches", () => downloadFile(`${url}/approaches.csv`, `${job.scenario}-approaches.csv`)),
  ];
  return [
    createElement("h2", {}, `${job.kind === "train" ? "Training" : "Comparing"} on ${job.scenario}: `, renderStatus(job)),
    createElement("div", { className: "row" }, createElement("progress", { ariaLabel: "Progress" }), actions),
    job.error && createElement("p", { className: "failed" }, job.error),
    job.result && (results ? renderEvaluation(job.result) : renderPlanNotice(job.result)),
  ].flat();
}

/** Return the table of an evaluation's intervals, with its notes and its failed and skipped policies. */
function renderEvaluation({ results, failed = {}, skipped = {}, notes = [], swept, sweep }) {
  const columns = Object.values(results);
  const metricNames = new Set(columns.flatMap(({ intervals }) => Object.keys(intervals)));
  const rows = [...metricNames].map((name) => (
    [name, ...columns.map(({ intervals }) => intervals[name] && formatInterval(intervals[name]))]
  ));
  return [
    ...Object.entries(failed).map(([name, cause]) => createElement("p", { className: "failed" }, `${name} failed: ${cause}`)),
    ...notes.map((note) => createElement("p", { className: "notice" }, note)),
    swept && createElement("p", { className: "notice" }, `The table is for ${swept}=${JSON.stringify(sweep[0].value)}; the report has every value.`),
    rows.length > 0 && createTable(["Metric", ...columns.map(({ policy }) => policy)], rows),
    ...Object.entries(skipped).map(([name, cause]) => createElement("p", {}, `${name} was skipped: ${cause}`)),
  ];
}

form.elements.scenario.onchange = ({ target }) => reloadView("jobs", { scenario: target.value });
handleSubmit(form, async ({ submitter }) => {
  const { scenario, algo, from, name, minutes } = Object.fromEntries(new FormData(form));
  const request = { kind: submitter.value, scenario, params: readParameters(form) };
  if (request.kind === "train") {
    if (from === undefined) throw new Error("Start from: select a policy, or scratch.");
    const providedOptions = Object.entries({ algo, from, name, minutes: Number(minutes) }).filter(([, value]) => value);
    Object.assign(request, Object.fromEntries(providedOptions));
  }
  reloadView("jobs", { job: (await sendPost("/v1/jobs", request)).id });
});
