// The view that uploads SUMO scenarios, and shows their import reports.

import { createButton, handleSubmit } from "./actions.js";
import { encodePath, loadJson, sendDelete, sendPost } from "./api.js";
import { createElement, createLink, createTable, formatNumber, getElement, reloadView, setChildren } from "./dom.js";

/** The keys that the address of this view may have. */
export const QUERY_KEYS = ["scenario"];

const form = getElement("upload-form");

/**
 * Show the upload form and the list of uploaded scenarios.
 * @param {URLSearchParams} query `scenario` is the id of an upload whose report to show.
 * @param {AbortSignal} signal Aborts when the address changes.
 */
export async function showView(query, signal) {
  setChildren(getElement("upload-report"));
  setChildren(getElement("uploads"));
  await Promise.all([showUploadList(signal), query.has("scenario") && showReport(query.get("scenario"), signal)]);
}

async function showReport(id, signal) {
  const { report } = await loadJson(encodePath`/v1/scenarios/${id}`, signal);
  if (!report) throw new Error(`Scenario '${id}' is built in, and has no import report.`);
  setChildren(getElement("upload-report"), renderReport(id, report));
}

async function showUploadList(signal) {
  const uploads = (await loadJson("/v1/scenarios", signal)).filter((scenario) => scenario.uploaded);
  const rows = uploads.map(({ id, description }) => [
    createLink(id, "upload", { scenario: id }),
    description,
    createLink("Watch", "watch", { scenario: id }),
    createButton("Remove", () => confirm(`Remove ${id}?`) && removeUpload(id)),
  ]);
  setChildren(getElement("uploads"), rows.length > 0 && createTable(["Upload", "", "", ""], rows));
}

async function removeUpload(id) {
  await sendDelete(encodePath`/v1/scenarios/${id}`);
  reloadView("upload", {});
}

function renderReport(id, report) {
  const renderList = (title, items) =>
    items.length ? [createElement("h3", {}, title), createElement("ul", {}, items.map((item) => createElement("li", {}, item)))] : [];
  const controllableCount = report.signals.filter((signal) => signal.controllable).length;
  const statistics = [report.vehicles, report.persons, report.begin_s, report.end_s, report.step_s];
  const signals = report.signals.map((signal) => [signal.id, signal.controllable ? "Yes" : `No: ${signal.reason}`]);
  return [
    createElement("h2", {}, id),
    createElement("p", {}, createLink("Watch it", "watch", { scenario: id }), " or ", createLink("train on it", "jobs", { scenario: id }), "."),
    createTable(
      ["Vehicles", "Persons", "Begin, s", "End, s", "Step, s", "Signals to control"],
      [[...statistics.map((value) => formatNumber(value)), `${controllableCount} of ${signals.length}`]],
    ),
    ...renderList("Notes", report.notes),
    ...renderList("Omitted", report.left_out),
    ...(signals.length ? [createElement("h3", {}, "Signals"), createTable(["Signal", "Can be controlled"], signals)] : []),
  ];
}

handleSubmit(form, async ({ submitter }) => {
  const body = new FormData(form);
  if (!body.get("config")) body.delete("config");
  submitter.textContent = "Importing…";
  try {
    const { id } = await sendPost("/v1/scenarios", body);
    form.reset();
    reloadView("upload", { scenario: id });
  } finally {
    submitter.textContent = "Upload";
  }
});
