// One kernel's cells, outputs and draft. It follows the kernel's messages, and keeps itself in the browser.
//
// A cell's state is unsent, queued, running, or how it ended: ok, error, aborted or lost.

import { Channel, randomId } from "./channel.js";
import { showProblem } from "./dom.js";
import { newScreen, write } from "./screen.js";
import { bytes } from "./words.js";

const SAVE_DELAY_MS = 150;
const MAX_OUTPUTS = 300; // of one cell. Past that, the first hundred and the latest are kept
const MAX_MESSAGE = 32 * 1024 ** 2;
const MAX_WIDGETS = 2000;
const WIDGET_FIELDS = ["_model_name", "children", "description", "value", "min", "max", "bar_style", "msg_id"];

export const isOver = (cell) => !["unsent", "queued", "running"].includes(cell.state);

export class Pad {
  #storage;
  #channel = null;
  #changed = new Set();
  #removed = new Set();
  #timer = null;
  #probe = null; // a request behind all of our cells. If one has not ended by its turn, it never will
  #isShown = false;
  isElsewhere = false;
  onChange = () => {}; // is given a cell, or nothing if only a widget or the pad itself has changed

  static async open(storage, kernel) {
    const { pad, cells } = await storage.read(kernel);
    const fresh = { kernel, session: randomId(), lastMessage: "", draft: "", widgets: new Map() };
    const opened = Object.assign(new Pad(), fresh, pad, { cells });
    opened.#storage = storage;
    return opened;
  }

  get isBusy() {
    return !this.cells.every(isOver);
  }

  // It is connected while it is shown, or has work under way.
  setShown(isShown) {
    this.#isShown = isShown;
    this.#followIfNeeded();
  }

  close() {
    this.#channel?.close();
    this.#channel = null;
    this.save();
  }

  // For a kernel that has gone.
  abandon() {
    this.#lose(this.cells);
    this.setShown(false);
  }

  run(code) {
    const place = (this.cells.at(-1)?.place ?? 0) + 1;
    const cell = { kernel: this.kernel, place, id: randomId(), code, state: "unsent", outputs: [], cut: 0 };
    this.cells.push(cell);
    this.#touch(cell);
    this.#sendUnsent();
    this.save();
  }

  remove(cell) {
    this.cells.splice(this.cells.indexOf(cell), 1);
    this.#removed.add(cell);
    this.#changed.delete(cell);
    this.onChange(cell);
    this.save();
  }

  setDraft(draft) {
    this.draft = draft;
    this.save();
  }

  cancelUnsent() {
    for (const cell of this.cells.filter(({ state }) => state === "unsent")) this.#end(cell, "aborted");
  }

  answer(cell, value) {
    if (!this.#channel?.isOpen) return;
    this.#channel.send("stdin", "input_reply", { value });
    this.#print(cell, "stdout", `${cell.question.prompt}${cell.question.password ? "" : value}\n`);
    cell.question = null;
    this.#touch(cell);
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.isElsewhere) return;
    const { kernel, session, lastMessage, draft, widgets } = this;
    const [changed, removed] = [this.#changed, this.#removed];
    [this.#changed, this.#removed] = [new Set(), new Set()];
    this.#storage.write({ kernel, session, lastMessage, draft, widgets }, changed, removed).catch((error) => {
      for (const cell of changed) this.#changed.add(cell);
      showProblem(
        new Error(`This browser cannot keep your cells (${error?.name}). Download the notebook, or remove some.`),
      );
    });
  }

  // As the Channel's client

  onOpen() {
    const sent = this.cells.filter((cell) => !isOver(cell) && cell.state !== "unsent");
    if (sent.length) {
      this.#probe = { id: randomId(), cells: sent };
      this.#channel.send("shell", "execute_request", { code: "", silent: true }, this.#probe.id);
    }
    this.#sendUnsent();
  }

  onTakenOver() {
    this.isElsewhere = true;
    this.close();
    this.onChange();
  }

  onMessage({ id, type, parent, content, size }) {
    const cell = this.cells.findLast((cell) => cell.id === parent);
    this.lastMessage = id;
    if (type === "update_display_data") this.#update(content, size);
    else if (type.startsWith("comm_")) this.#followWidget(type, content);
    else if (cell) this.#apply(cell, type, content, size);
    else if (parent === this.#probe?.id && content.execution_state === "idle") this.#lose(this.#probe.cells);
    this.#timer ??= setTimeout(() => this.save(), SAVE_DELAY_MS);
  }

  #apply(cell, type, content, size) {
    if (type === "status" && content.execution_state === "busy")
      Object.assign(cell, { state: "running", began: Date.now() });
    else if (type === "status" && content.execution_state === "idle") cell.isIdle = true;
    else if (type === "execute_input") cell.count = Number(content.execution_count);
    else if (type === "execute_reply") this.#takeReply(cell, content);
    else if (type === "input_request") cell.question = { prompt: String(content.prompt), password: !!content.password };
    else if (type === "stream")
      this.#print(cell, content.name === "stdout" ? "stdout" : "stderr", String(content.text));
    else if (type === "error") this.#add(cell, failureIn(content));
    else if (type === "clear_output") this.#clear(cell, content.wait);
    else if (type === "display_data" || type === "execute_result")
      this.#add(cell, { type, ...displayIn(content, size) });
    if (cell.isIdle && cell.reply && cell.state === "running") this.#end(cell, cell.reply);
    this.#touch(cell);
  }

  #takeReply(cell, content) {
    cell.reply = ["ok", "aborted"].includes(content.status) ? content.status : "error";
    if (cell.reply === "error" && !cell.outputs.some(({ type }) => type === "error"))
      this.#add(cell, failureIn(content));
    const pages = Array.isArray(content.payload) ? content.payload.filter((one) => one?.source === "page") : [];
    for (const page of pages) this.#add(cell, { type: "display_data", ...displayIn(page, 0) });
  }

  #print(cell, name, text) {
    this.#clearIfWaiting(cell);
    const last = cell.outputs.at(-1);
    const output = last?.name === name && last.owner === this.#ownerIn(cell) ? last : null;
    const stream = output ?? this.#add(cell, { type: "stream", name, screen: newScreen(), version: 0 });
    write(stream.screen, text);
    stream.version++;
  }

  #add(cell, output) {
    this.#clearIfWaiting(cell);
    cell.outputs.push(Object.assign(output, { owner: this.#ownerIn(cell) }));
    if (cell.outputs.length > MAX_OUTPUTS) cell.cut += cell.outputs.splice(MAX_OUTPUTS / 3, 1).length;
    return output;
  }

  // An Output widget clears only what it has captured.
  #clear(cell, wait) {
    const owner = this.#ownerIn(cell);
    cell.waiting = wait ? { owner } : null;
    if (!wait) Object.assign(cell, { outputs: owner ? cell.outputs.filter((one) => one.owner !== owner) : [], cut: 0 });
  }

  #clearIfWaiting(cell) {
    if (cell.waiting && cell.waiting.owner === this.#ownerIn(cell)) this.#clear(cell, false);
  }

  #ownerIn(cell) {
    return cell.capturing?.at(-1) ?? "";
  }

  #update(content, size) {
    const fresh = displayIn(content, size);
    for (const cell of this.cells) {
      for (const output of cell.outputs.filter(({ display }) => display && display === fresh.display)) {
        Object.assign(output, fresh, { version: (output.version ?? 0) + 1 });
        this.#touch(cell);
      }
    }
  }

  #followWidget(type, { comm_id: id, data }) {
    const state = Object.entries(data?.state ?? {}).filter(([field]) => WIDGET_FIELDS.includes(field));
    if (type === "comm_close" || !(this.widgets.has(id) || data?.state?._model_name)) return;
    if (/^Layout|Style/.test(data?.state?._model_name) || JSON.stringify(state).length > 20_000) return;
    this.widgets.set(id, { ...this.widgets.get(id), ...Object.fromEntries(state) });
    if (this.widgets.size > MAX_WIDGETS) this.widgets.delete(this.widgets.keys().next().value);
    for (const cell of typeof data?.state?.msg_id === "string" ? this.cells.filter((cell) => !isOver(cell)) : []) {
      cell.capturing = [
        ...(cell.capturing ?? []).filter((other) => other !== id),
        ...(data.state.msg_id === cell.id ? [id] : []),
      ];
    }
    this.onChange();
  }

  #sendUnsent() {
    for (const cell of this.#channel?.isOpen ? this.cells.filter(({ state }) => state === "unsent") : []) {
      cell.state = "queued";
      this.#touch(cell);
      this.save(); // first, so that a reload cannot send it twice
      this.#channel.send("shell", "execute_request", { code: cell.code, silent: false, allow_stdin: true }, cell.id);
    }
  }

  #lose(cells) {
    for (const cell of cells.filter((cell) => !isOver(cell)))
      this.#end(cell, cell.reply ?? (cell.isIdle ? "ok" : "lost"));
  }

  #end(cell, state) {
    Object.assign(cell, { state, question: null, seconds: cell.began && (Date.now() - cell.began) / 1000 });
    this.#touch(cell);
    this.save();
    this.#followIfNeeded();
  }

  #followIfNeeded() {
    if (!this.isElsewhere && (this.#isShown || this.isBusy)) this.#channel ??= new Channel(this);
    else if (this.#channel) this.close();
  }

  #touch(cell) {
    this.#changed.add(cell);
    this.onChange(cell);
  }
}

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
