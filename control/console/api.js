// Calls to the server. The key lives in this tab's sessionStorage, and leaves only as a header.

import { synchronise } from "./clock.js";

const STORED_KEY = "sandgate.key";
const PATIENCE = 30_000;
/** Three of the server's keep-alive periods. */
const LONGEST_SILENCE = 45_000;

/** Fires `reached`, `lost`, and `refused` when the key is no longer good. */
export const server = new EventTarget();

export const key = {
  get: () => sessionStorage.getItem(STORED_KEY),
  set: (value) => sessionStorage.setItem(STORED_KEY, value),
  forget: () => sessionStorage.removeItem(STORED_KEY),
};

/** `status` is 0 if no answer came. */
export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const sandboxPath = (id, rest = "") => `sandboxes/${encodeURIComponent(id)}${rest}`;
export const get = (path, query, signal) => call("GET", path, { query, signal });

export async function call(method, path, { signal, ...options } = {}) {
  const limit = AbortSignal.any([AbortSignal.timeout(PATIENCE), signal].filter(Boolean));
  const response = await send(method, path, { ...options, signal: limit });
  const text = await response.text();
  signal?.throwIfAborted();
  return text ? JSON.parse(text) : null;
}

/** Yields server-sent events in batches, the first one empty. EventSource cannot send the key. */
export async function* follow(path, query, signal) {
  const silence = new AbortController();
  const options = { query, signal: AbortSignal.any([signal, silence.signal]) };
  const response = await send("GET", path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  yield [];
  for (let rest = ""; ;) {
    const timer = setTimeout(() => silence.abort(), LONGEST_SILENCE);
    const { value, done } = await reader.read().finally(() => clearTimeout(timer));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

/** JSON from a sandbox's own port. Its failures say nothing about the server or the key. */
export async function getFromPort(id, port, path) {
  const signal = AbortSignal.timeout(PATIENCE);
  const response = await request("GET", sandboxPath(id, `/proxy/${port}/${path}`), { signal });
  if (!response.ok) throw new Error(`port ${port} answered ${response.status}`);
  return response.json();
}

function request(method, path, { query = {}, body, signal }) {
  const url = new URL(`v1/${path}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    if (value) url.searchParams.set(name, value);
  }
  const headers = { "OPEN-SANDBOX-API-KEY": key.get(), "Content-Type": "application/json" };
  // A redirect would carry the key to wherever it leads.
  const options = { method, headers, signal, redirect: "error", cache: "no-store" };
  return fetch(url, { ...options, body: JSON.stringify(body) });
}

async function send(method, path, options) {
  const response = await request(method, path, options).catch((error) => {
    throw error.name === "AbortError" ? error : lost();
  });
  synchronise(response.headers.get("Date"));
  const failure = response.ok ? null : await response.json().catch(() => ({}));
  // An error in another shape is a load balancer's.
  if (failure && !failure.code && response.status >= 500) throw lost();
  server.dispatchEvent(new Event(response.status === 401 ? "refused" : "reached"));
  if (!failure) return response;
  const message = failure.message ?? `the server answered ${response.status}`;
  throw new ApiError(response.status, failure.code, message);
}

function lost() {
  server.dispatchEvent(new Event("lost"));
  return new ApiError(0, "UNREACHABLE", "the server does not answer");
}
