// One env that a policy controls, with its scenes prefetched ahead of the playback clock.

import { encodePath, retryRequest, sendDelete, sendGet, sendPost } from "./api.js";
import { formatPolicyLabel, formatRef } from "./cards.js";

const HALTING_SPEED_MPS = 0.1;
const UNCOUNTED_KINDS = ["pedestrian", "arrived"];
const MAX_INTERPOLATION_M = 120;
const LOST_ENV_STATUSES = [404, 410, 500];

/** Runs one episode on the server, and buffers its scenes. `metrics` is set once the episode has ended. */
export class Player {
  series = { time: [], meanSpeed: [], halting: [] };
  metrics = null;
  map = null;
  vehicleCount = 0;
  #scenes = [];
  #isFetching = false;
  #abortController = new AbortController();
  #url = null;
  #stepCount = 0;
  #lostAtStep = null;

  /**
   * @param {object} card The policy. Requests refer to exactly this version.
   * @param {{scenario: string, params: object, seed: number}} episode
   */
  constructor(card, episode) {
    Object.assign(this, { card, episode, label: formatPolicyLabel(card), ref: formatRef(card) });
  }

  /** Create the env, and load its map and first scene. */
  async loadEpisode() {
    const [map, scene] = await this.#callEnv((url) => Promise.all([sendGet(`${url}/map`), sendGet(`${url}/state`)]));
    this.map = map;
    this.#scenes = [scene];
    this.#recordStatistics(scene);
  }

  /** Abort all requests, and resolve when the server has deleted the env. */
  close() {
    this.#abortController.abort();
    return this.#deleteEnv();
  }

  async #deleteEnv() {
    const url = this.#url;
    this.#url = null;
    if (url) await sendDelete(url).catch(() => {}); // It may have expired.
  }

  /** Create an env, and replay the episode up to `#stepCount`: a seed determines its episode. */
  async #createEnv() {
    const { scenario, params, seed } = this.episode;
    const { id } = await sendPost("/v1/envs", { scenario, params: { ...this.card.params, ...params } });
    const url = (this.#url = encodePath`/v1/envs/${id}`);
    this.#abortController.signal.throwIfAborted();
    await sendPost(`${url}/reset`, { seed });
    if (this.#stepCount) await sendPost(`${url}/step`, { policy: this.ref, steps: this.#stepCount });
  }

  /** Run `request(url)`. A failed request may have advanced the env, so a retry gets a new one. */
  #callEnv(request) {
    const { signal } = this.#abortController;
    const attemptRequest = async () => {
      try {
        if (!this.#url) await this.#createEnv();
        signal.throwIfAborted();
        return await request(this.#url);
      } catch (error) {
        await this.#deleteEnv();
        throw error;
      }
    };
    return retryRequest(attemptRequest, signal, (error) => error.isServerUnavailable || this.#recordLostEnv(error));
  }

  /** Return whether to replace the env. That is done at most once a step, since a crash would repeat. */
  #recordLostEnv({ status }) {
    if (!LOST_ENV_STATUSES.includes(status) || this.#lostAtStep === this.#stepCount) return false;
    this.#lostAtStep = this.#stepCount;
    return true;
  }

  /** The simulation time of the latest buffered scene, in seconds. */
  get bufferedTime() {
    return this.#scenes.at(-1).time;
  }

  /** Fetch scenes until `bufferedTime` reaches `time` or the episode ends. Only one fetch runs at a time. */
  async prefetchUntil(time) {
    if (this.#isFetching) return;
    this.#isFetching = true; // It stays set after a failure, so that the error occurs only once.
    while (!this.metrics && this.bufferedTime < time) {
      const { result, scenes } = await this.#callEnv((url) => sendPost(`${url}/film`, { policy: this.ref }));
      this.#stepCount = result.step;
      this.#scenes.push(...scenes);
      this.metrics = result.metrics;
    }
    this.#isFetching = false;
  }

  /** Return the interpolated scene at `time`, which must not decrease: earlier scenes are discarded. */
  getSceneAt(time) {
    while (this.#scenes[1]?.time <= time) {
      this.#scenes.shift();
      this.#recordStatistics(this.#scenes[0]);
    }
    const [previous, next] = this.#scenes;
    if (!next) return previous;
    const fraction = Math.max(0, (time - previous.time) / (next.time - previous.time));
    next.vehiclesById ??= new Map(next.vehicles.map((vehicle) => [vehicle.id, vehicle]));
    const vehicles = previous.vehicles.map((vehicle) => interpolateVehicle(vehicle, next.vehiclesById.get(vehicle.id), fraction));
    return { ...previous, vehicles };
  }

  #recordStatistics({ time, vehicles }) {
    const speeds = vehicles.filter(({ kind }) => !UNCOUNTED_KINDS.includes(kind)).map(({ speed }) => speed);
    this.vehicleCount = speeds.length;
    this.series.time.push(time);
    this.series.meanSpeed.push(speeds.length ? speeds.reduce((a, b) => a + b) / speeds.length : null);
    this.series.halting.push(speeds.filter((speed) => speed < HALTING_SPEED_MPS).length);
  }
}

/** Return the vehicle at `fraction` of the way `from` one state `to` the next, unless it has left or jumped. */
function interpolateVehicle(from, to, fraction) {
  if (!to || Math.hypot(to.x - from.x, to.y - from.y) > MAX_INTERPOLATION_M) return from;
  const interpolateField = (name) => from[name] + fraction * (to[name] - from[name]);
  const angleChange = ((to.angle - from.angle + 540) % 360) - 180;
  return { ...from, x: interpolateField("x"), y: interpolateField("y"), speed: interpolateField("speed"), angle: from.angle + fraction * angleChange };
}
