// The gateway's API. The token is kept for this tab only, and goes only in a header.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  clear: () => sessionStorage.removeItem("token"),
};

export async function request(method, parts, body, headers = {}) {
  const url = ["api", ...parts].map(encodeURIComponent).join("/");
  const response = await fetch(url, { method, body, headers: { ...headers, Authorization: `token ${token.get()}` } });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ message: `The gateway answered ${response.status}.` }));
  throw new Refusal(response.status, problem.message);
}

export async function get(...parts) {
  return (await request("GET", parts)).json();
}

export async function post(parts, body = {}) {
  const response = await request("POST", parts, JSON.stringify(body));
  return response.status === 204 ? null : response.json();
}

// Yields a cell's events as they come. The last is the whole execution.
export async function* execute(id, code) {
  const response = await request("POST", ["kernels", id, "execute"], JSON.stringify({ code }), {
    Accept: "application/x-ndjson",
  });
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
