// The node's HTTP API: requests, the member's token, the node's clock and the event stream.

const TOKEN_KEY = "gpumart-member";
const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 30_000;
/** The node sends an event every 5 s or so; this much silence is a dead connection. */
const SILENCE_MS = 20_000;

let token = null;
let skewMs = 0;
let quietUntilMs = 0;

try {
  token = sessionStorage.getItem(TOKEN_KEY);
} catch {
  // Storage is blocked, so each load asks for the token.
}

/** An answer that is not a success, with the node's own message. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message ?? `the node answered ${status}`);
    this.status = status;
    this.needsToken = status === 401 || status === 403;
  }
}

export const hasToken = () => Boolean(token);

export function setToken(text) {
  token = text;
  try {
    sessionStorage.setItem(TOKEN_KEY, text);
  } catch {
    // It still serves until the next load.
  }
}

/** Unix seconds by the node's clock, which is the one that its times are from. */
export const now = () => Math.floor((Date.now() + skewMs) / 1000);

/** A name as a value in a query. The language has no escapes. */
export const quoted = (name) => `"${name.replaceAll('"', "")}"`;

/** A query string without the empty parameters, which the node refuses. */
export function search(parameters) {
  const text = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return text && `?${text}`;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** One 429 holds back every request, since they share a limit. */
async function request(url, signal, onBusy) {
  for (;;) {
    while (Date.now() < quietUntilMs) {
      onBusy?.();
      await sleep(quietUntilMs - Date.now());
    }
    const headers = token ? { "Gpumart-Member": token } : {};
    const response = await fetch(url, { headers, signal, cache: "no-store" });
    const date = Date.parse(response.headers.get("Date"));
    if (date) skewMs = date - Date.now();
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    if (response.status !== 429) throw new Refusal(response.status, body?.error?.message);
    const after = response.headers.get("Retry-After");
    const waitMs = Number(after) * 1000 || Date.parse(after) - date || 0;
    quietUntilMs = Date.now() + Math.max(waitMs, FIRST_RETRY_MS);
  }
}

export async function get(path, parameters, signal) {
  return (await request(`v1/${path}${search(parameters)}`, signal)).json();
}

/** Reads the stream to its end. EventSource cannot send the token's header. */
async function listen(signal, { onEvent, onState }) {
  const silence = new AbortController();
  const response = await request("v1/events", AbortSignal.any([signal, silence.signal]), () => onState("rate-limited"));
  onState("live");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let name = "";
  for (;;) {
    const timer = setTimeout(() => silence.abort(), SILENCE_MS);
    const { value, done } = await reader.read().finally(() => clearTimeout(timer));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) name = line.slice("event:".length).trim();
      if (line.startsWith("data:")) onEvent(name, JSON.parse(line.slice("data:".length)));
    }
  }
}

/** Follows the node's events until `signal` aborts, reconnecting as needed. */
export async function follow(signal, handlers) {
  let retryMs = FIRST_RETRY_MS;
  while (!signal.aborted) {
    const startedMs = Date.now();
    const error = await listen(signal, handlers).catch((error) => error);
    if (signal.aborted) return;
    if (error?.needsToken) return handlers.onLocked(error);
    handlers.onState("offline");
    if (Date.now() - startedMs > LAST_RETRY_MS) retryMs = FIRST_RETRY_MS;
    // Jitter, so that a restarted node does not get all its pages back at once.
    await sleep(retryMs * (0.5 + Math.random() / 2));
    retryMs = Math.min(retryMs * 2, LAST_RETRY_MS);
  }
}
