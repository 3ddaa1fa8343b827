// Repeating work while a view is open and its tab is in sight.

const changes = new EventTarget();

/** Makes every poll run now, after the person has changed something. */
export const refresh = () => changes.dispatchEvent(new Event("change"));

/** Runs `work` now and every `period` ms until `signal` aborts. Runs never overlap. */
export async function poll(period, signal, work, onerror = () => {}) {
  let isStale = false;
  changes.addEventListener("change", () => (isStale = true), { signal });
  while (await visible(signal)) {
    isStale = false;
    await work().catch((error) => signal.aborted || onerror(error));
    if (!isStale)
      await next(changes, "change", AbortSignal.any([signal, AbortSignal.timeout(period)]));
  }
}

/** Waits until the tab is in sight. False if `signal` has aborted. */
export async function visible(signal) {
  while (document.hidden && !signal.aborted) await next(document, "visibilitychange", signal);
  return !signal.aborted;
}

/** Returns a function that ends the signal it last gave, and gives a new one. */
export function restartable(parent) {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return AbortSignal.any([current.signal, parent].filter(Boolean));
  };
}

function next(target, event, signal) {
  return new Promise((resolve) => {
    if (signal.aborted) return resolve();
    const finish = () => {
      target.removeEventListener(event, finish);
      signal.removeEventListener("abort", finish);
      resolve();
    };
    target.addEventListener(event, finish);
    signal.addEventListener("abort", finish);
  });
}
