// What a kernel's messages do to a cell and to the widgets. Both are plain data, so that they can be stored.

import { newScreen, write } from "./screen.js";
import { bytes } from "./words.js";

const MAX_OUTPUTS = 300; // of one cell. Past that, the first hundred and the latest are kept
const MAX_MESSAGE = 32 * 1024 ** 2;
const MAX_WIDGETS = 2000;
const MAX_WIDGET_STATE = 20_000; // characters of JSON
const WIDGET_FIELDS = ["_model_name", "children", "description", "value", "min", "max", "bar_style", "msg_id"];

export function applyProgress(cell, { type, content }) {
  const state = type === "status" && content.execution_state;
  if (state === "busy") Object.assign(cell, { state: "running", began: Date.now() });
  else if (state === "idle") cell.isIdle = true;
  else if (type === "execute_input") cell.count = Number(content.execution_count);
  else if (type === "execute_reply") takeReply(cell, content);
  else if (type === "input_request") cell.question = { prompt: String(content.prompt), password: !!content.password };
}

export function applyOutput(cell, { type, content, size }) {
  if (type === "stream") print(cell, content.name === "stdout" ? "stdout" : "stderr", String(content.text));
  else if (type === "error") add(cell, failureIn(content));
  else if (type === "clear_output") clear(cell, content.wait);
  else if (type === "display_data" || type === "execute_result") add(cell, { type, ...displayIn(content, size) });
}

// Returns the cells that show that display.
export function applyUpdate(cells, { content, size }) {
  const fresh = displayIn(content, size);
  return cells.filter((cell) => {
    const outputs = cell.outputs.filter(({ display }) => display && display === fresh.display);
    for (const output of outputs) Object.assign(output, fresh, { version: output.version + 1 });
    return outputs.length;
  });
}

// `cells` are those under way. An Output widget names the one whose output it is capturing.
export function applyComm(widgets, cells, { content: { comm_id: id, data } }) {
  const state = Object.fromEntries(Object.entries(data?.state ?? {}).filter(([key]) => WIDGET_FIELDS.includes(key)));
  if (!(widgets.has(id) || state._model_name) || /^Layout|Style/.test(state._model_name)) return;
  if (JSON.stringify(state).length > MAX_WIDGET_STATE) return;
  widgets.set(id, { ...widgets.get(id), ...state });
  if (widgets.size > MAX_WIDGETS) widgets.delete(widgets.keys().next().value);
  if (typeof state.msg_id !== "string") return;
  for (const cell of cells) {
    cell.capturing = (cell.capturing ?? []).filter((other) => other !== id);
    if (state.msg_id === cell.id) cell.capturing.push(id);
  }
}

export function print(cell, name, text) {
  clearIfWaiting(cell);
  const last = cell.outputs.at(-1);
  const goesOn = last?.name === name && last.owner === ownerIn(cell);
  const stream = goesOn ? last : add(cell, { type: "stream", name, screen: newScreen() });
  write(stream.screen, text);
  stream.version++;
}

function takeReply(cell, content) {
  cell.reply = ["ok", "aborted"].includes(content.status) ? content.status : "error";
  if (cell.reply === "error" && !cell.outputs.some(({ type }) => type === "error")) add(cell, failureIn(content));
  const pages = Array.isArray(content.payload) ? content.payload.filter((one) => one?.source === "page") : [];
  for (const page of pages) add(cell, { type: "display_data", ...displayIn(page, 0) });
}

function add(cell, output) {
  clearIfWaiting(cell);
  cell.outputs.push(Object.assign(output, { owner: ownerIn(cell), serial: ++cell.lastSerial, version: 0 }));
  if (cell.outputs.length > MAX_OUTPUTS) cell.cut += cell.outputs.splice(MAX_OUTPUTS / 3, 1).length;
  return output;
}

// An Output widget clears only what it has captured.
function clear(cell, wait) {
  const owner = ownerIn(cell);
  cell.waiting = wait ? { owner } : null;
  if (!wait) Object.assign(cell, { outputs: owner ? cell.outputs.filter((one) => one.owner !== owner) : [], cut: 0 });
}

function clearIfWaiting(cell) {
  if (cell.waiting?.owner === ownerIn(cell)) clear(cell, false);
}

const ownerIn = (cell) => cell.capturing?.at(-1) ?? "";

function displayIn({ data, transient }, size) {
  const tooLarge = { "text/plain": `[an output of ${bytes(size)} was cut: write it to a file instead]` };
  const forms = Object.entries(size > MAX_MESSAGE ? tooLarge : Object(data));
  const chart = data?.["application/vnd.warmcell.charts+json"]?.[0];
  return {
    data: Object.fromEntries(forms.filter(([kind]) => !kind.startsWith("application/vnd.warmcell."))),
    alt: chart ? `A ${chart.kind} chart. ${chart.title}` : "An image from the cell",
    display: transient?.display_id,
  };
}

function failureIn({ ename, evalue, traceback }) {
  const lines = Array.isArray(traceback) ? traceback.map(String) : [];
  return { type: "error", ename: String(ename), evalue: String(evalue ?? ""), traceback: lines };
}
