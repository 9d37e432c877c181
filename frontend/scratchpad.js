// The editor, and the cells of the chosen kernel.

import * as api from "./api.js";
import { CellView } from "./cell.js";
import { $, $$, onPress } from "./dom.js";
import { Pad } from "./pad.js";
import { stateOf } from "./words.js";

const REDRAW_MS = 60;

export class Scratchpad {
  #pads = new Map(); // by kernel
  #views = new Map(); // of the cells that are shown
  #stale = new Set();
  #timer = null;
  #wanted = null;
  #kernels = new Map(); // their models
  pad = null;
  edits = 0; // counts changes to the editor's text. Running a cell is one, since it empties the editor

  constructor(storage, afterCell) {
    Object.assign(this, { storage, afterCell });
    const submit = () => this.#submit();
    const isInLines = (editor) => editor.getCursor("from").line !== editor.getCursor("to").line;
    this.editor = CodeMirror($("#editor"), {
      mode: "python",
      theme: "warm",
      indentUnit: 4,
      matchBrackets: true,
      lineWrapping: true,
      viewportMargin: Infinity,
      placeholder: "Python, to run in this kernel",
      screenReaderLabel: "Python code",
      extraKeys: {
        "Shift-Enter": submit,
        "Ctrl-Enter": submit,
        "Cmd-Enter": submit,
        Tab: (editor) => (editor.getValue() ? editor.execCommand("indentMore") : $("#run").focus()),
        "Shift-Tab": (editor) => (isInLines(editor) ? editor.execCommand("indentLess") : CodeMirror.Pass),
        Esc: () => $("#run").focus(),
      },
    });
    delete CodeMirror.keyMap.basic["Shift-Tab"]; // so that it moves the focus
    this.editor.on("changes", () => {
      this.edits++;
      this.pad?.setDraft(this.editor.getValue());
    });
    $("#run").onclick = submit;
    $("#elsewhere button").onclick = () => this.show(this.#wanted);
    onPress($("#interrupt"), () => {
      this.pad.cancelUnsent();
      return api.post(["kernels", this.pad.kernel, "interrupt"]);
    });
  }

  async show(id) {
    this.pad?.setShown(false);
    [this.#wanted, this.pad] = [id, null];
    this.#views.clear();
    this.#loadDraft("");
    this.#redraw();
    if (!id) return;
    const pad = this.#pads.get(id)?.isLatest ? this.#pads.get(id) : await Pad.open(this.storage, id);
    if (id !== this.#wanted || this.pad) return;
    for (const [other, { isLatest }] of this.#pads) if (!isLatest) this.#pads.delete(other);
    this.#pads.set(id, pad);
    this.#loadDraft(pad.draft);
    this.pad = pad;
    pad.onChange = (cell) => pad === this.pad && this.#redrawSoon(cell);
    pad.follow(this.#kernels.get(id));
    pad.setShown(true);
    this.#redraw();
    this.editor.refresh();
  }

  // `kernels` are all the models that there are, by id.
  follow(kernels) {
    this.#kernels = kernels;
    for (const [id, pad] of this.#pads) pad.follow(kernels.get(id));
    this.#showInterrupt();
  }

  async erase(id) {
    const pad = this.#pads.get(id);
    this.#pads.delete(id);
    await (pad ? pad.erase() : this.storage.remove(id));
  }

  async revealEditor() {
    await Promise.allSettled($$("#cells img").map((image) => image.decode()));
    $(".composer").scrollIntoView({ block: "nearest" });
  }

  // Replaces the editor's text, and drops its undo history, which is another kernel's.
  #loadDraft(text) {
    this.editor.swapDoc(CodeMirror.Doc(text, "python"));
  }

  #submit() {
    const code = this.editor.getValue();
    if (code.trim() && this.pad && !this.pad.isElsewhere && !this.pad.isGone) {
      this.editor.setValue("");
      this.pad.run(code);
      this.#redraw();
    }
    this.editor.focus();
  }

  #edit(code) {
    const draft = this.editor.getValue();
    if (code) this.editor.setValue(draft.trim() && draft !== code ? `${draft}\n${code}` : code);
    this.editor.focus();
    this.editor.execCommand("goDocEnd");
  }

  #redrawSoon(cell) {
    this.#stale.add(cell);
    this.#timer ??= setTimeout(() => this.#redraw(), REDRAW_MS);
  }

  #redraw() {
    clearTimeout(this.#timer);
    const [stale, cells, composer] = [this.#stale, new Set(this.pad?.cells), $(".composer")];
    const { top, bottom } = composer.getBoundingClientRect();
    const isFollowing = stale.size && top > 0 && bottom <= innerHeight + 1;
    [this.#timer, this.#stale] = [null, new Set()];
    if (!this.#views.size) $("#cells").replaceChildren();
    for (const [cell, view] of this.#views) {
      if (!cells.has(cell) && this.#views.delete(cell)) view.element.remove();
      else if (stale.has(cell)) view.update();
      if (stale.has(undefined)) view.updateWidgets();
    }
    for (const cell of cells) {
      if (this.#views.has(cell)) continue;
      this.#views.set(cell, new CellView(this.pad, cell, (code) => this.#edit(code)));
      $("#cells").append(this.#views.get(cell).element);
    }
    $("#kernel").inert = !this.pad; // until it has been read, or what is typed would be lost
    $("#elsewhere").hidden = !this.pad?.isElsewhere;
    composer.classList.toggle("away", !!this.pad?.isElsewhere);
    this.#showInterrupt();
    if (isFollowing) composer.scrollIntoView({ block: "nearest" });
    if (stale.size && !this.pad?.isBusy) this.afterCell();
  }

  // Another client's cell can be interrupted too.
  #showInterrupt() {
    const kernel = this.#kernels.get(this.#wanted);
    const [button, isNeeded] = [$("#interrupt"), this.pad?.isBusy || (kernel && stateOf(kernel) === "busy")];
    if (!isNeeded && document.activeElement === button) $("#run").focus();
    button.hidden = !isNeeded;
  }
}
