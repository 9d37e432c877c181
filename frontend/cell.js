// One cell on the page. Only the outputs that have changed are drawn again.

import { element, quiet } from "./dom.js";
import { draw, drawWidget } from "./outputs.js";
import { isOver } from "./pad.js";
import { count, duration } from "./words.js";

const WORDS = {
  unsent: "Waiting for the gateway",
  queued: "Queued",
  running: "Running…",
  paused: "Paused until the kernel is resumed",
  aborted: "Not run",
  lost: "No result came: the kernel ended, or never got this cell",
};

export class CellView {
  #drawn = new Map(); // for each output, its node and the version that that shows
  #status = element("span", { className: "quiet status" });
  #output = element("div", { className: "output" });
  #cut = quiet();
  #question = null;

  constructor(pad, cell, edit) {
    Object.assign(this, { pad, cell, edit });
    const source = element("pre", { className: "source cm-s-warm" });
    CodeMirror.runMode(cell.code, "python", source);
    const button = (words, onclick) => element("button", { className: "plain", onclick }, words);
    this.remove = button("Remove", () => {
      pad.remove(cell);
      edit("");
    });
    const footer = element(
      "footer",
      { className: "row" },
      this.#status,
      button("Edit", () => edit(cell.code)),
      this.remove,
    );
    this.element = element("article", { className: "cell" }, source, this.#output, footer);
    this.update();
  }

  update() {
    const { cell } = this;
    const nodes = cell.outputs.map((output) => this.#nodeFor(output));
    this.#cut.textContent = `[${count(cell.cut, "output")} were cut here]`;
    if (cell.cut) nodes.splice(nodes.length / 3, 0, this.#cut);
    if (cell.question) nodes.push((this.#question ??= this.#ask()));
    else this.#question = null;
    const wanted = new Set(nodes);
    for (const [output, { node }] of this.#drawn) if (!wanted.has(node)) this.#drawn.delete(output);
    for (const node of Array.from(this.#output.children)) if (!wanted.has(node)) node.remove();
    // Moving a node would load its frame again.
    nodes.forEach(
      (node, place) => node.parentNode || this.#output.insertBefore(node, this.#output.children[place] ?? null),
    );
    const state = cell.state === "running" && this.pad.isAsleep ? "paused" : cell.state;
    this.#status.textContent = WORDS[state] ?? `[${cell.count ?? " "}] ${duration(cell.seconds ?? 0)}`;
    this.element.ariaBusy = state === "running" ? "true" : null;
    this.remove.hidden = !isOver(cell);
  }

  updateWidgets() {
    for (const [output, { node }] of this.#drawn)
      if (node.className === "widget") drawWidget(node, output, this.pad.widgets);
  }

  #nodeFor(output) {
    const old = this.#drawn.get(output);
    if (old && old.version === output.version) return old.node;
    let node = draw(output, this.pad.widgets);
    if (old && output.type === "stream") {
      const wasAtEnd = old.node.scrollHeight - old.node.scrollTop - old.node.clientHeight < 8;
      node = Object.assign(old.node, { textContent: node.textContent });
      if (wasAtEnd) node.scrollTop = node.scrollHeight;
    }
    this.#drawn.set(output, { node, version: output.version });
    return node;
  }

  #ask() {
    const { prompt, password } = this.cell.question;
    const input = element("input", { type: password ? "password" : "text", autocomplete: "off" });
    const form = element(
      "form",
      {},
      element("label", { className: "row" }, prompt || "The cell asks for input", input),
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      this.pad.answer(this.cell, input.value);
      if (!this.cell.question) this.edit("");
      this.#question = null;
    };
    setTimeout(() => this.pad.draft || input.focus());
    return form;
  }
}
