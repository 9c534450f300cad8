// Requests to the viewer. A response from another run than the earlier ones never reaches its caller.
let generations = null;

// Thrown in place of a response that nothing should draw, because a newer one is on its way.
export class Superseded extends Error {}

// Gets a `replaced` event with the indices of the runs that have changed, or with none if the viewer has restarted.
export const server = new EventTarget();

export async function get(path, parameters = {}) {
  const asked = generations;
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
  const response = await fetch(`api/${path}?${query}`).catch((error) => {
    throw Object.assign(error, { offline: true });
  });
  const body = await response.json();
  const current = response.headers.get("X-Distaff-Generations");
  if (asked !== null && asked !== generations) throw new Superseded();
  generations = current;
  if (asked !== null && asked !== current) {
    const [[oldViewer, ...before], [viewer, ...after]] = [asked.split(" "), current.split(" ")];
    const runs = viewer === oldViewer ? [...after.keys()].filter((run) => after[run] !== before[run]) : [];
    server.dispatchEvent(new CustomEvent("replaced", { detail: runs }));
    throw new Superseded();
  }
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

// Returns a `get` for one drawing of the page. Its requests fail once the next drawing has begun.
let latest = 0;
export function newDrawing() {
  const own = ++latest;
  return (...request) => get(...request).finally(() => {
    if (own !== latest) throw new Superseded();
  });
}

// For a pane that shows its own error. Any other failure concerns the whole page.
export function asMessage(error) {
  if (!error.status) throw error;
  return { problem: error.message };
}
