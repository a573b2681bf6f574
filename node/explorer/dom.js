// Puts values on the page. Strings from the API are strangers' text: here they only ever become
// text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

const isPresent = (value) => value !== null && value !== undefined && value !== false;

/** An element. Children may be nested lists; null, undefined and false are left out. */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

/**
 * Makes `parent` hold the like of `wanted`, reusing its nodes by tag and `data-key`, so that an
 * update keeps the focus and the selection. Listeners therefore belong on `parent` or above it.
 */
export function patch(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const nodes = wanted.map((node) => {
    const old = spare.get(keyOf(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    // Moving a node would blur it, so the others move around the focused one.
    if (node === place || node.contains(document.activeElement)) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function update(old, node) {
  if (old.isEqualNode(node)) return old;
  if (old instanceof Text) {
    old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    // The content security policy allows styles only through the CSSOM.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
  return old;
}

/** Leaves the same text alone, which a live region would otherwise speak again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Shows a message, or with none hides its place. */
export function setMessage(element, message) {
  element.hidden = !message;
  setText(element, message ?? "");
}

/** Tells a screen reader of a change that the user asked for. */
export function speak(text) {
  byId("spoken").textContent = text;
}

/** A command with its Copy button, whose clicks the panel passes to `copy`. */
export const commandBox = (command) =>
  el("div", { class: "command", "data-key": "command" },
    el("code", {}, command),
    el("button", { class: "copy primary", "aria-label": "Copy the command" }, "Copy"));

/** The start of a command that takes a card. A host that runs no containers cannot be rented as a box. */
export const renting = (runsContainers) => `gpumart ${runsContainers ? "rent" : "run job.wasm"}`;

/** A command that waits for a card, in a form that the hosts of a market with this capacity can run. */
export const waitCommand = ({ hosts, container_hosts: containerHosts }) =>
  el("code", {}, `${renting(hosts === 0 || containerHosts > 0)} --max-price 2 --wait 1h`);

/** The clipboard API is missing on plain HTTP, where the text is selected and copied the old way. */
export async function copy(button) {
  const code = button.previousElementSibling;
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    getSelection().selectAllChildren(code);
    isCopied = document.execCommand("copy");
  }
  button.textContent = isCopied ? "Copied" : "Selected";
  speak(isCopied ? "Copied" : "The command is selected, for you to copy");
}

/** Fills a list, or says why it is empty. */
export function fill(list, items, whenEmpty) {
  patch(list, items.length ? items : [el(list.matches("ul") ? "li" : "p", { class: "empty" }, whenEmpty)]);
}

export const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round(whole ? (100 * part) / whole : 0)}%`;
/** Sizes are in GB, as in filters and queries. They round down, so that a size typed as a minimum finds its offer. */
export const gigabytes = (bytes) => `${figure(Math.floor(bytes / 1e8) / 10)} GB`;
export const size = (mib) => gigabytes(mib * 2 ** 20);
export const date = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(seconds, 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} d`;
}

export const ago = (at, now) => el("span", { title: date(at) }, `${duration(now - at)} ago`);
export const expiry = (at, now) => el("span", { title: date(at) }, at > now ? `expires in ${duration(at - now)}` : "expired");

/** A stranger's text, isolated so that its direction cannot reorder what is around it. */
export const named = (text) => el("bdi", {}, text);

/** The parts that are present, with dots between them. */
export const dotted = (...parts) => parts.filter(Boolean).flatMap((part, at) => (at ? [" · ", part] : [part]));

export const tag = (text, tone = "", title = null) => el("span", { class: `tag ${tone}`, title }, text);

/** Peer ids all begin alike, so the end is what tells them apart. */
export const shortKey = (key) => el("code", { title: key }, `…${key.slice(-8)}`);

// The name of every provider's host, unless it sells a cluster.
const ONLY_HOST = "main";

export const providerLink = ({ provider, host }) =>
  el("a", { href: `?${new URLSearchParams({ provider })}`, "data-route": "" }, host && host !== ONLY_HOST ? named(host) : shortKey(provider));

export const hardware = ({ gpu, slice }) => [el("bdi", { class: "gpu" }, gpu), slice && [" ", tag(named(slice), "slice", "A MIG slice")]];

const LEVELS = new Map([
  ["simulated", ["warning", "There is no such card"]],
  ["reported", ["", "The provider's own word"]],
  ["challenged", ["good", "The card did timed work, which was checked"]],
  ["attested", ["good", "The card did timed work, and its chip signed a report"]],
]);

export const evidence = (level) => tag(level, ...(LEVELS.get(level) ?? []));
export const unreached = () => tag("unreached", "bad", "This node has not got through to the provider");

/** A list of terms, without those that have no value. */
export const facts = (terms) =>
  el("dl", { class: "facts" }, Object.entries(terms).map(([term, value]) => (value ? el("div", {}, el("dt", {}, term), el("dd", {}, value)) : null)));
