// Drives a gateway as VS Code does, and prints what it saw as JSON. Arguments: its URL and a token.
const { KernelManager, ServerConnection, SessionManager } = require("@jupyterlab/services");
const WebSocket = require("ws");

const [baseUrl, token] = process.argv.slice(2);
const sockets = [];
let online = true;

class Droppable extends WebSocket {
  constructor(url, protocols) {
    super(online ? url : url.replace("/channels", "/nowhere"), protocols);
    sockets.push(this);
  }
}

const serverSettings = ServerConnection.makeSettings({
  baseUrl,
  wsUrl: baseUrl.replace("http", "ws"),
  token,
  appendToken: true,
  WebSocket: Droppable,
});

function request(path, init) {
  return ServerConnection.makeRequest(`${baseUrl}/api/kernels${path}`, init, serverSettings);
}

async function printed(kernel, code, onOutput = () => {}) {
  let text = "";
  const future = kernel.requestExecute({ code });
  future.onIOPub = (message) => {
    if (message.header.msg_type === "stream") onOutput((text += message.content.text));
  };
  await future.done;
  return text;
}

// Drop the connection, let the cell finish with nobody listening, and only then allow a redial.
async function stayAway(kernel) {
  online = false;
  sockets.at(-1).terminate();
  while ((await (await request(`/${kernel.id}`, {})).json()).connections > 0);
  await request(`/${kernel.id}/files/go`, { method: "PUT", body: "" });
  await request(`/${kernel.id}/execute`, { method: "POST", body: JSON.stringify({ code: "" }) });
  online = true;
}

async function main() {
  const kernelManager = new KernelManager({ serverSettings });
  const sessions = new SessionManager({ kernelManager, serverSettings });
  const options = { path: "work.ipynb", name: "work", type: "notebook", kernel: { name: "warmcell" } };
  const session = await sessions.startNew(options);
  const { kernel } = session;
  const seen = { first: await printed(kernel, "x = 42; print(x)"), protocol: sockets.at(-1).protocol };
  await sessions.refreshRunning();
  seen.sessions = Array.from(sessions.running(), (model) => model.path);

  const waiting = `
import os, time
print("before", flush=True)
while not os.path.exists("go"): time.sleep(0.05)
print("while away")`;
  seen.replayed = await printed(kernel, waiting, (text) => text === "before\n" && stayAway(kernel));

  await kernel.requestKernelInfo(); // behind the one that a reconnect sends, which a restart would cancel
  await kernel.restart();
  seen.restarted = await printed(kernel, "print('x' in dir())");
  await session.shutdown();
  seen.left = await (await request("", {})).json();
  console.log(JSON.stringify(seen));
  process.exit(0);
}

main();
