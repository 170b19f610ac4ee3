// Line charts. Plotly is large, so it loads in the background and only the charts wait for it.

import { RequestError, retryRequest } from "./api.js";
import { createElement } from "./dom.js";

const loadPlotly = () => new Promise((onload, reject) => {
  const onerror = ({ target }) => {
    target.remove();
    reject(new RequestError("The chart library cannot be loaded."));
  };
  document.head.append(createElement("script", { src: "/web/plotly.min.js", onload, onerror }));
});

const plotlyLoaded = retryRequest(loadPlotly, new AbortController().signal);

// Plotly interprets HTML tags in its labels.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

/**
 * Remove the chart from `container`.
 * @param {HTMLElement} container
 */
export async function clearChart(container) {
  await plotlyLoaded;
  Plotly.purge(container);
}

/**
 * Draw or update the line chart in `container`.
 * @param {HTMLElement} container
 * @param {{title: string, xLabel: string, mode?: string}} options `mode` is that of a Plotly scatter trace.
 * @param {{name: string, x: number[], y: number[], color: string}[]} lines
 */
export async function drawLineChart(container, { title, xLabel, mode = "lines" }, lines) {
  await plotlyLoaded;
  const traces = lines.map(({ name, x, y, color }) => (
    { name: escapeHtml(name), x: [...x], y: [...y], mode, line: { color, width: 2 } }
  ));
  const axis = { gridcolor: "#eceff4", zeroline: false, fixedrange: true, automargin: true };
  const layout = {
    title: { text: escapeHtml(title), x: 0.02, font: { size: 14 } },
    font: { family: "system-ui, sans-serif", color: "#566074" },
    margin: { l: 48, r: 16, t: 38, b: 38 },
    xaxis: { ...axis, title: { text: xLabel, standoff: 4 } },
    yaxis: axis,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "x unified",
  };
  Plotly.react(container, traces, layout, { displayModeBar: false, responsive: true });
}
