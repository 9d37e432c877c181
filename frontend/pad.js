// One kernel's cells, outputs and draft. It follows the kernel's messages, and keeps itself in the browser.
//
// A cell's state is unsent, queued, running, or how it ended: ok, error, aborted or lost.

import { Channel, randomId } from "./channel.js";
import { showProblem } from "./dom.js";
import { applyComm, applyOutput, applyProgress, applyUpdate, print } from "./messages.js";
import { nameOf } from "./words.js";

const SAVE_DELAY_MS = 150;

export const isOver = (cell) => !["unsent", "queued", "running"].includes(cell.state);

export class Pad {
  #storage;
  #channel = null;
  #changed = new Set();
  #removed = new Set();
  #timer = null;
  #unsure = []; // cells that were under way when the channel opened
  #probe = null; // a request behind those. If one has not ended by its turn, it never will
  #isShown = false;
  #isErased = false;
  isAsleep = false;
  isGone = false;
  isElsewhere = false;
  onChange = () => {}; // is given a cell, or nothing if only a widget or the pad itself has changed

  static async open(storage, kernel) {
    const { pad, cells } = await storage.read(kernel);
    const fresh = { kernel, name: "", session: randomId(), lastMessage: "", draft: "", widgets: new Map() };
    const opened = Object.assign(new Pad(), fresh, pad, { cells });
    opened.#storage = storage;
    return opened;
  }

  get isBusy() {
    return !this.cells.every(isOver);
  }

  // Otherwise another tab may have stored more since.
  get isLatest() {
    return !this.isElsewhere && (this.#channel !== null || this.#changed.size > 0);
  }

  setShown(isShown) {
    this.#isShown = isShown;
    this.#connectIfNeeded();
  }

  // With its kernel's model, or with nothing if that has gone.
  follow(model) {
    const isAsleep = model?.warmcell.state === "suspended" && !model.warmcell.memory_lost;
    const isChange = isAsleep !== this.isAsleep;
    Object.assign(this, { isAsleep, isGone: !model, name: model ? nameOf(model) : this.name });
    if (isChange) for (const cell of this.cells.filter((cell) => !isOver(cell))) this.onChange(cell);
    if (this.isGone) this.#lose(this.cells);
    this.#connectIfNeeded();
    this.#sendProbe();
  }

  erase() {
    this.#isErased = true;
    this.follow(null);
    return this.#storage.remove(this.kernel);
  }

  run(code) {
    const place = Math.max((this.cells.at(-1)?.place ?? 0) + 1, Date.now()); // so that two tabs never take the same
    const empty = { outputs: [], lastSerial: 0, cut: 0 };
    const cell = { kernel: this.kernel, place, id: randomId(), code, state: "unsent", ...empty };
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
    this.#storage.setDiscarded(this.kernel, false);
    this.save();
  }

  cancelUnsent() {
    for (const cell of this.cells.filter(({ state }) => state === "unsent")) this.#end(cell, "aborted");
  }

  answer(cell, value) {
    if (!this.#channel?.isOpen) return;
    this.#channel.send("stdin", "input_reply", { value });
    print(cell, "stdout", `${cell.question.prompt}${cell.question.password ? "" : value}\n`);
    cell.question = null;
    this.#touch(cell);
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.isElsewhere || this.#isErased || (this.isGone && this.#storage.isDiscarded(this.kernel))) return;
    const { kernel, name, session, lastMessage, draft, widgets } = this;
    const isEmpty = !this.cells.length && !draft.trim();
    const row = { kernel, name, session, lastMessage, draft, widgets, isEmpty, savedAt: Date.now() };
    const [changed, removed] = [this.#changed, this.#removed];
    [this.#changed, this.#removed] = [new Set(), new Set()];
    this.#storage.write(row, changed, removed).catch((error) => {
      for (const cell of changed) this.#changed.add(cell);
      const cause = `This browser cannot keep your cells (${error?.name}).`;
      showProblem(new Error(`${cause} Download the notebook, or remove some.`));
    });
  }

  // As the Channel's client

  onOpen() {
    this.#unsure = this.cells.filter((cell) => !isOver(cell) && cell.state !== "unsent");
    this.#sendProbe();
    this.#sendUnsent();
  }

  onTakenOver() {
    this.isElsewhere = true;
    this.#connectIfNeeded();
    this.onChange();
  }

  onMessage(message) {
    const { id, type, parent, content } = message;
    const cell = this.cells.findLast((cell) => parent.startsWith(cell.id));
    this.lastMessage = id;
    this.#timer ??= setTimeout(() => this.save(), SAVE_DELAY_MS);
    if (type === "update_display_data") {
      for (const updated of applyUpdate(this.cells, message)) this.#touch(updated);
    } else if (type === "comm_open" || type === "comm_msg") {
      const underWay = this.cells.filter((cell) => !isOver(cell));
      applyComm(this.widgets, underWay, message);
      this.onChange();
    } else if (parent === this.#probe?.id && content.execution_state === "idle") {
      this.#lose(this.#probe.cells);
    } else if (cell) {
      applyOutput(cell, message);
      if (parent === cell.id) applyProgress(cell, message);
      this.#touch(cell);
      if (cell.isIdle && cell.reply && cell.state === "running") this.#end(cell, cell.reply);
    }
  }

  // It would wake a kernel that sleeps. Threads print under the latest request, so its id begins with the last cell's.
  #sendProbe() {
    if (!this.#unsure.length || this.isAsleep || !this.#channel?.isOpen) return;
    const last = this.cells.findLast(({ state }) => state !== "unsent") ?? this.#unsure[0];
    [this.#probe, this.#unsure] = [{ id: `${last.id}-${randomId()}`, cells: this.#unsure }, []];
    this.#channel.send("shell", "execute_request", { code: "", silent: true }, this.#probe.id);
  }

  #sendUnsent() {
    if (!this.#channel?.isOpen) return;
    for (const cell of this.cells.filter(({ state }) => state === "unsent")) {
      cell.state = "queued";
      this.#touch(cell);
      this.save(); // first, so that a reload cannot send it twice
      this.#channel.send("shell", "execute_request", { code: cell.code, silent: false, allow_stdin: true }, cell.id);
    }
  }

  #lose(cells) {
    for (const cell of cells) if (!isOver(cell)) this.#end(cell, cell.reply ?? (cell.isIdle ? "ok" : "lost"));
  }

  #end(cell, state) {
    Object.assign(cell, { state, question: null, seconds: cell.began && (Date.now() - cell.began) / 1000 });
    this.#touch(cell);
    this.save();
    this.#connectIfNeeded();
  }

  // It is connected while it is shown, or has work under way.
  #connectIfNeeded() {
    if (!this.isElsewhere && !this.isGone && (this.#isShown || this.isBusy)) this.#channel ??= new Channel(this);
    else if (this.#channel) {
      this.#channel.close();
      this.#channel = null;
      this.save();
    }
  }

  #touch(cell) {
    this.#changed.add(cell);
    this.onChange(cell);
  }
}
