// The gateway's API. The token is kept for this tab only, and is never in an address that a server sees.

const TOKEN = `token ${location.pathname}`; // one site may have several gateways

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // Whether trying again later may be enough.
  get isPassing() {
    return this.status === 0 || this.status === 503;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  clear: () => sessionStorage.removeItem(TOKEN),
};

// A route is the parts of a path after /api, and perhaps a last object for its query.
export function address(route) {
  const query = typeof route.at(-1) === "object" ? `?${new URLSearchParams(route.at(-1))}` : "";
  const parts = ["api", ...route.slice(0, query ? -1 : undefined)];
  return new URL(parts.map(encodeURIComponent).join("/") + query, location);
}

export async function request(method, route, body, { headers, signal } = {}) {
  const unreachable = new Refusal(0, "The gateway could not be reached.");
  const options = { method, body, signal, headers: { ...headers, Authorization: `token ${token.get()}` } };
  const response = await fetch(address(route), options).catch(() => Promise.reject(unreachable));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  if (problem?.message) throw new Refusal(response.status, problem.message);
  // A proxy has answered.
  throw response.status >= 502 ? unreachable : new Refusal(response.status, `The answer was ${response.status}.`);
}

export async function get(...route) {
  return (await request("GET", route)).json();
}

export async function send(method, route, body = {}) {
  const response = await request(method, route, JSON.stringify(body));
  return response.status === 204 ? null : response.json();
}

export const post = (route, body) => send("POST", route, body);

export async function* events(route, signal) {
  const response = await request("GET", route, null, { headers: { Accept: "application/x-ndjson" }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = pending + lines[0];
    pending = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.type === "problem") throw new Refusal(event.status, event.message);
      yield event;
    }
  }
}
