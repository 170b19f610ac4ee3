// The client of the HTTP API: authentication, errors, and retries that survive a restart of the server.

import { showError } from "./errors.js";

const GATEWAY_STATUSES = [502, 503, 504];
const RETRY_INTERVAL_MS = 1000;
const READ_TIMEOUT_MS = 30_000;

const tokenDialog = document.getElementById("token-dialog");
let pendingPrompt = null;

/** Resolve once the user has entered a token. Concurrent requests share one dialog. */
function promptForToken() {
  pendingPrompt ??= new Promise((resolve) => {
    tokenDialog.onclose = () => {
      const field = tokenDialog.querySelector("input");
      sessionStorage.token = field.value.trim().replace(/[^!-~]/g, "");
      field.value = "";
      pendingPrompt = null;
      resolve();
    };
    tokenDialog.showModal();
  });
  return pendingPrompt;
}

/** A failed request. `status` is the HTTP status, or null if no complete response arrived. */
export class RequestError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }

  get isServerUnavailable() {
    return this.status === null || GATEWAY_STATUSES.includes(this.status);
  }
}

/** Resolve to the response's body, decoded by the `Response` method named `bodyType`. A 401 prompts for the token. */
async function sendRequest(method, url, { body, bodyType = "json", signal, timeoutMs } = {}) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
  const isJson = body && !(body instanceof FormData);
  if (isJson) headers["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(url, {
      method,
      headers,
      body: isJson ? JSON.stringify(body) : body,
      keepalive: method === "DELETE", // Envs are also deleted when the tab closes.
      signal: AbortSignal.any([signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean)),
    });
    if (response.ok) return await response[bodyType]();
  } catch {
    signal?.throwIfAborted();
    throw new RequestError("The server cannot be reached.");
  }
  if (response.status === 401) {
    await promptForToken();
    return sendRequest(method, url, { body, bodyType, signal, timeoutMs });
  }
  const problem = await response.json().catch(() => null); // A proxy's error page is not JSON.
  signal?.throwIfAborted();
  throw new RequestError(problem?.detail ?? `The server responded with HTTP status ${response.status}.`, response.status);
}

/**
 * A template tag that builds a URL path, with each value escaped as one segment or query value.
 * @param {TemplateStringsArray} literals
 * @param {...string} values
 * @throws {Error} If a segment is empty, `.` or `..`, or contains `/`. Even escaped, it would match another route.
 */
export function encodePath(literals, ...values) {
  const invalidValue = values.find((value, index) => literals[index].endsWith("/") && /^\.{0,2}$|\//.test(value));
  if (invalidValue !== undefined) throw new Error(`'${invalidValue}' is not a valid name.`);
  return String.raw(literals, ...values.map(encodeURIComponent));
}

/**
 * GET `url` once, and resolve to the response's body. Rejects with a `RequestError`.
 * @param {string} url
 * @param {{bodyType?: "json" | "blob", signal?: AbortSignal, timeoutMs?: number}} [options]
 */
export const sendGet = (url, options) => sendRequest("GET", url, options);

/**
 * POST `body` to `url`, and resolve to the response's JSON. Rejects with a `RequestError`.
 * @param {string} url
 * @param {object | FormData} [body]
 */
export const sendPost = (url, body = {}) => sendRequest("POST", url, { body });

/**
 * PUT `body` to `url`, and resolve to the response's JSON. Rejects with a `RequestError`.
 * @param {string} url
 * @param {object} body
 */
export const sendPut = (url, body) => sendRequest("PUT", url, { body });

/**
 * DELETE `url`. Rejects with a `RequestError`.
 * @param {string} url
 */
export const sendDelete = (url) => sendRequest("DELETE", url, { bodyType: "text" });

/**
 * Save the content of `url` as `filename`. A plain link could not send the token.
 * @param {string} url
 * @param {string} filename
 */
export async function downloadFile(url, filename) {
  const content = await sendGet(url, { bodyType: "blob" });
  if (!content.size) throw new Error(`${filename} was not saved: the server's copy is empty.`);
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const isTransient = (error) => error.isServerUnavailable || error.status >= 500 || [408, 429].includes(error.status);

/** Resolve after `RETRY_INTERVAL_MS`, or as soon as `signal` aborts. */
function waitForInterval(signal) {
  return signal.aborted || new Promise((resolve) => {
    const finishWait = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", finishWait);
      resolve();
    };
    const timer = setTimeout(finishWait, RETRY_INTERVAL_MS);
    signal.addEventListener("abort", finishWait);
  });
}

/**
 * Repeat `request` until it succeeds, and resolve to its result. The banner shows its error meanwhile.
 * @param {() => Promise<any>} request
 * @param {AbortSignal} signal Once it aborts, the promise rejects, even if a result has arrived.
 * @param {(error: RequestError) => boolean} [isRetryable] Any error that it does not accept is rethrown.
 */
export async function retryRequest(request, signal, isRetryable = isTransient) {
  const source = Symbol();
  try {
    while (true) {
      signal.throwIfAborted();
      try {
        const result = await request();
        signal.throwIfAborted();
        return result;
      } catch (error) {
        signal.throwIfAborted();
        if (!(error instanceof RequestError && isRetryable(error))) throw error;
        showError(new Error(`${error.message.replace(/\.$/, "")}. Retrying…`), source);
      }
      await waitForInterval(signal);
    }
  } finally {
    showError(null, source);
  }
}

/**
 * Resolve to the JSON at `url`, retrying after transient errors until `signal` aborts.
 * @param {string} url
 * @param {AbortSignal} signal
 */
export const loadJson = (url, signal) => retryRequest(() => sendGet(url, { signal, timeoutMs: READ_TIMEOUT_MS }), signal);

/**
 * Call `update` every `RETRY_INTERVAL_MS` until `signal` aborts. The banner shows the error of its latest call.
 * @param {() => Promise<void>} update
 * @param {AbortSignal} signal
 */
export async function pollUntilAborted(update, signal) {
  const source = Symbol();
  while (!signal.aborted) {
    showError(await update().then(() => null, (error) => error), source);
    await waitForInterval(signal);
  }
  showError(null, source);
}
