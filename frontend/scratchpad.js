// The editor, and each kernel's cells. They last as long as the tab.

import * as api from "./api.js";
import { $, duration, element, onPress } from "./dom.js";
import * as outputs from "./outputs.js";

const MAX_OUTPUTS = 200;

export class Scratchpad {
  #histories = new Map();
  #id = null;

  constructor(afterCell) {
    this.afterCell = afterCell;
    const submit = () => void this.#submit();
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
        Tab: "indentMore",
        "Shift-Tab": "indentLess",
        Esc: () => $("#run").focus(),
      },
    });
    $("#run").onclick = submit;
    onPress($("#interrupt"), () => api.post(["kernels", this.#id, "interrupt"]));
  }

  show(id) {
    this.#id = id;
    $("#cells").replaceChildren(this.#history(id));
    this.editor.refresh();
  }

  keepOnly(ids) {
    for (const id of this.#histories.keys()) if (!ids.includes(id)) this.#histories.delete(id);
  }

  async run(code) {
    const id = this.#id;
    const source = element("div");
    const status = element("span", { className: "quiet" }, "Running…");
    const output = element("div", { className: "output", role: "log" });
    const edit = element("button", { className: "plain", onclick: () => this.#edit(code) }, "Edit");
    const footer = element("footer", { className: "row" }, status, edit);
    const cell = element("article", { className: "cell", ariaBusy: "true" }, source, output, footer);
    this.#history(id).append(cell);
    CodeMirror(source, { value: code, mode: "python", theme: "warm", readOnly: "nocursor", lineWrapping: true });

    const start = performance.now();
    let ending = "The connection was lost";
    try {
      for await (const event of api.execute(id, code)) {
        const following = $(".composer").getBoundingClientRect().top < innerHeight;
        if (event.type === "stdout" || event.type === "stderr") outputs.stream(output, event.type, event.text);
        else if (event.type === "result") output.append(outputs.result(event));
        else if (event.type === "execution") {
          if (event.error) output.append(outputs.failure(event.error));
          ending = `[${event.execution_count ?? " "}] ${duration((performance.now() - start) / 1000)}`;
        }
        if (output.childElementCount > MAX_OUTPUTS) output.firstElementChild.remove();
        if (following && cell.isConnected) $(".composer").scrollIntoView({ block: "nearest" });
      }
    } catch (error) {
      output.append(outputs.failure({ name: "The cell did not finish", value: error.message }));
      ending = "";
    }
    status.textContent = ending;
    cell.ariaBusy = null;
    this.afterCell(id);
  }

  #submit() {
    const code = this.editor.getValue();
    if (!code.trim()) return this.editor.focus();
    this.editor.setValue("");
    return this.run(code);
  }

  #edit(code) {
    this.editor.setValue(code);
    this.editor.focus();
    this.editor.execCommand("goDocEnd");
  }

  #history(id) {
    if (!this.#histories.has(id)) this.#histories.set(id, element("div"));
    return this.#histories.get(id);
  }
}
