// The `chromium` on PATH, for the scripts that drive the explorer page.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { env } from "node:process";
import { URL } from "node:url";
import { chromium } from "playwright-core";

/** Only a hang takes this long. No test measures time by it. */
export const TIMEOUT_MS = 60_000;
export const SCREENS = { desktop: { width: 1280, height: 900 }, phone: { width: 320, height: 568 } };

const faults = [];
let browser;

/** Runs `test` with a browser, and fails if it does or if any page had a fault. */
export async function withBrowser(test) {
  const executablePath = env.PATH.split(delimiter).map((dir) => join(dir, "chromium")).find(existsSync);
  assert(executablePath, "there is no chromium on PATH");
  browser = await chromium.launch({
    executablePath,
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
  });
  try {
    await test();
  } catch (error) {
    // A page error is often why a step timed out, so both are reported.
    faults.push(error.stack);
  } finally {
    await browser.close();
  }
  assert(faults.length === 0, faults.join("\n"));
}

/** A page with an empty cache. An error in it, or a request to anywhere but `url`'s origin, is a fault. */
export async function newPage(url, settings) {
  const page = await browser.newPage({ viewport: SCREENS.desktop, ...settings });
  page.setDefaultTimeout(TIMEOUT_MS);
  page.on("pageerror", (error) => faults.push(`page error: ${error.stack}`));
  page.on("request", (request) => {
    const to = new URL(request.url());
    // Chromium's own icon in a date field is a `data:` URL.
    if (to.origin !== new URL(url).origin && to.protocol !== "data:") faults.push(`request to ${to}`);
  });
  await page.exposeFunction("reportFault", (fault) => faults.push(fault));
  await page.addInitScript(() => {
    globalThis.addEventListener("securitypolicyviolation", (event) =>
      globalThis.reportFault(`CSP violation: ${event.violatedDirective} at ${event.sourceFile}:${event.lineNumber}`));
  });
  return page;
}

export const rows = (page, hasText) => page.locator("#offers .offer", { hasText });
export const isLive = (page) => page.locator("#status[data-state=live]").waitFor();
export const hasParameter = (page, name, value) => page.waitForURL((at) => at.searchParams.get(name) === value);

export async function showsOnly(page, text) {
  await rows(page, text).first().waitFor();
  await rows(page).filter({ hasNotText: text }).first().waitFor({ state: "detached" });
}

/** Runs in the page. Lists the visible elements that cut off their content, or that need scrolling sideways. */
async function clippedElements() {
  const { document, getComputedStyle, requestAnimationFrame } = globalThis;
  // The charts take their new size in the frame after the window's.
  for (let frames = 0; frames < 2; frames++) await new Promise(requestAnimationFrame);
  const isForScreenReaders = (box) => box && (getComputedStyle(box).clipPath !== "none" || isForScreenReaders(box.parentElement));
  const clips = (box) => box === document.documentElement || box.matches(".part, .number, select") || getComputedStyle(box).overflowX !== "visible";
  // A menu cuts off its text without overflowing.
  const neededWidth = (box) => {
    if (!box.matches("select")) return box.scrollWidth;
    box.style.width = "max-content";
    const width = box.clientWidth;
    box.style.width = "";
    return width;
  };
  return [...document.querySelectorAll("html, body :not(input)")]
    .filter((box) => clips(box) && neededWidth(box) > box.clientWidth && !isForScreenReaders(box))
    .map((box) => `${box.cloneNode().outerHTML} ${box.textContent.trim().slice(0, 40)}`);
}

export async function fitsAPhone(page) {
  await page.setViewportSize(SCREENS.phone);
  const clipped = await page.evaluate(clippedElements);
  assert.deepEqual(clipped, [], `${page.url()} is too wide for a phone:\n${clipped.join("\n")}`);
  await page.setViewportSize(SCREENS.desktop);
}
