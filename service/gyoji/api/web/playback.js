// Synchronized playback of two players, with their canvases, captions, charts and final scores.

import { clearChart, drawLineChart } from "./charts.js";
import { createElement, createTable, formatNumber, getElement, setChildren } from "./dom.js";
import { showError } from "./errors.js";
import { Camera, HIGHLIGHT_COLORS, SceneRenderer } from "./renderer.js";

const SERIES_COLORS = ["#7a8497", "#2457d6"];
const CHARTS = [
  ["speed-chart", "meanSpeed", "Mean speed, m/s"],
  ["halting-chart", "halting", "Halting vehicles"],
];
const CHART_INTERVAL_MS = 1000;
const PREFETCH_S = 1;
const FOLLOW_VIEW_WIDTH_M = 180;

const sides = [...document.querySelectorAll(".side")];
const canvases = sides.map((side) => side.querySelector("canvas"));
const camera = new Camera();
canvases.forEach((canvas) => camera.attachControls(canvas));

/** Clear the canvases, captions, charts and scores of the last episode. */
export function clearPlayback() {
  sides.forEach((side) => side.querySelectorAll("b, span").forEach((caption) => caption.replaceChildren()));
  for (const canvas of canvases) {
    canvas.getContext("2d").reset();
    canvas.ariaLabel = "No traffic";
  }
  getElement("clock").value = formatClock(0);
  setChildren(getElement("final-scores"));
  for (const [id] of CHARTS) clearChart(getElement(id));
}

function showStatus(text) {
  for (const side of sides) side.querySelector("span").textContent = text;
}

/** The animation of one episode under two policies, on a common simulation clock. */
export class Playback {
  isPaused = false;
  #isStopped = false;
  #isFinished = false;
  #lastFrameMs = null;
  #lastChartMs = -Infinity;
  #lastChartTime = null;
  #renderers = null;
  #startTime = 0;
  #time = 0;

  /** @param {import("./player.js").Player[]} players The left and the right side. */
  constructor(players) {
    this.players = players;
  }

  get isLoading() {
    return !this.#isStopped && !this.#renderers;
  }

  /** Open the envs after `previousEnvsDeleted` resolves, so that two pairs never count against a limit at once. */
  async startPlayback(previousEnvsDeleted) {
    this.players.forEach(({ label }, index) => {
      sides[index].querySelector("b").textContent = label;
      canvases[index].ariaLabel = `The traffic under ${label}`;
    });
    showStatus("Loading…");
    await previousEnvsDeleted;
    await this.#stopOnError(Promise.all(this.players.map((player) => player.loadEpisode())));
    if (this.#isStopped) return;
    this.#renderers = this.players.map(({ map }, index) => new SceneRenderer(canvases[index], map));
    this.#time = this.#startTime = Math.min(...this.players.map((player) => player.bufferedTime));
    this.#initializeCamera();
    requestAnimationFrame((now) => this.#renderFrame(now));
  }

  /** Stop the animation, and resolve when the server has deleted the envs. */
  stopPlayback() {
    this.#isStopped = true;
    return Promise.all(this.players.map((player) => player.close()));
  }

  #stopOnError(promise) {
    return promise.catch((error) => {
      if (this.#isStopped) return;
      showError(error);
      showStatus("Stopped");
      this.stopPlayback();
    });
  }

  /** Show the whole map, or follow a vehicle if the map is too long and narrow for that. */
  #initializeCamera() {
    camera.fitToMap(this.players[0].map);
    const { width, height } = camera.bounds;
    getElement("follow").checked = width > 6 * height && width > FOLLOW_VIEW_WIDTH_M;
    if (getElement("follow").checked) camera.zoom = width / FOLLOW_VIEW_WIDTH_M;
  }

  #renderFrame(nowMs) {
    if (this.#isStopped) return;
    this.#advanceClock(Math.min(0.25, (nowMs - (this.#lastFrameMs ?? nowMs)) / 1000));
    this.#lastFrameMs = nowMs;
    this.players.forEach((player, index) => this.#drawSide(player, index));
    getElement("clock").value = formatClock(this.#time - this.#startTime);
    if (nowMs - this.#lastChartMs > CHART_INTERVAL_MS && this.#time !== this.#lastChartTime) {
      [this.#lastChartMs, this.#lastChartTime] = [nowMs, this.#time];
      this.#updateCharts();
    }
    if (!this.#isFinished && this.players.every((player) => player.metrics && this.#time >= player.bufferedTime)) this.#showFinalScores();
    requestAnimationFrame((now) => this.#renderFrame(now));
  }

  /** Advance the clock by `elapsedS` of real time, but not past the buffer of the slower side. */
  #advanceClock(elapsedS) {
    if (this.isPaused) return;
    const speed = Number(getElement("speed").value);
    const runningPlayers = this.players.filter((player) => !player.metrics);
    const maxTime = runningPlayers.length
      ? Math.min(...runningPlayers.map((player) => player.bufferedTime))
      : Math.max(...this.players.map((player) => player.bufferedTime));
    this.#time = Math.max(this.#time, Math.min(maxTime, this.#time + elapsedS * speed));
    runningPlayers.forEach((player) => this.#stopOnError(player.prefetchUntil(this.#time + PREFETCH_S * speed)));
  }

  #drawSide(player, index) {
    const scene = player.getSceneAt(this.#time);
    const followedVehicle = getElement("follow").checked && Object.keys(HIGHLIGHT_COLORS).reverse()
      .map((kind) => scene.vehicles.find((vehicle) => vehicle.kind === kind))
      .find(Boolean);
    this.#renderers[index].drawScene(scene, followedVehicle || camera, camera.getScale(canvases[index]));
    const { meanSpeed, halting } = player.series;
    sides[index].querySelector("span").textContent = player.vehicleCount
      ? `${player.vehicleCount} vehicles · ${halting.at(-1)} halting · ${meanSpeed.at(-1).toFixed(1)} m/s`
      : "0 vehicles";
  }

  #updateCharts() {
    for (const [id, name, title] of CHARTS) {
      const lines = this.players.map(({ label, series }, index) => (
        { name: label, x: series.time.map((time) => time - this.#startTime), y: series[name], color: SERIES_COLORS[index] }
      ));
      drawLineChart(getElement(id), { title, xLabel: "Time, s" }, lines);
    }
  }

  #showFinalScores() {
    this.#isFinished = true;
    const metricNames = new Set(this.players.flatMap(({ metrics }) => Object.keys(metrics)));
    const rows = [...metricNames].map((name) => [name, ...this.players.map(({ metrics }) => formatNumber(metrics[name]))]);
    const { scenario, seed } = this.players[0].episode;
    const labels = this.players.map(({ label }) => label);
    setChildren(getElement("final-scores"), createElement("h2", {}, `Scores on ${scenario}, seed ${seed}`), createTable(["Metric", ...labels], rows));
    this.players.forEach((player) => player.close());
  }
}

function formatClock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
