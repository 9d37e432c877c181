// The chosen kernel's /workspace.

import * as api from "./api.js";
import { $, bytes, element, onPress, showProblem } from "./dom.js";

const MAX_SHOWN = 500;
const HINT = "Drop a file anywhere to put it in /workspace.";

export class Files {
  #id = null;
  #folder = [];
  #stale = true;

  constructor() {
    $("#upload").onclick = () => $("#picker").click();
    $("#picker").onchange = ({ target }) => this.#upload(Array.from(target.files)).then(() => (target.value = ""));
    const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
    const highlight = (on) => $("#files-note").classList.toggle("over", on);
    // In the capturing phase, or the editor would paste the file's text.
    for (const name of ["dragover", "dragleave", "drop"]) {
      const listener = (event) => {
        if (!carriesFiles(event)) return;
        event.preventDefault();
        event.stopPropagation();
        highlight(name === "dragover");
        if (name === "drop" && this.#id) this.#upload(Array.from(event.dataTransfer.files));
      };
      document.addEventListener(name, listener, true);
    }
  }

  // Listing would wake a kernel, so one that is asleep is listed only once it wakes.
  show(id, awake) {
    if (id !== this.#id) {
      [this.#id, this.#folder, this.#stale] = [id, [], true];
      $("#files").replaceChildren();
      $("#files-note").textContent = awake ? "Loading…" : "The kernel is asleep. Resume it to see its files.";
    }
    if (awake && this.#stale) this.reload(id);
  }

  async reload(id = this.#id) {
    if (id !== this.#id) return;
    this.#stale = false;
    try {
      const entries = await api.get(...this.#route());
      if (id !== this.#id) return;
      const up = this.#folder.length ? [{ name: "..", type: "folder" }] : [];
      $("#files").replaceChildren(...[...up, ...entries.slice(0, MAX_SHOWN)].map((entry) => this.#row(entry)));
      const more = entries.length > MAX_SHOWN ? `And ${entries.length - MAX_SHOWN} more. ` : "";
      $("#files-note").textContent = (entries.length ? more : "No files yet. ") + HINT;
    } catch (error) {
      this.#folder = [];
      if (id === this.#id) $("#files-note").textContent = `The files cannot be listed: ${error.message}`;
    }
  }

  #row({ name, type, size }) {
    const isFolder = type === "folder";
    const button = element(
      "button",
      { className: "plain", title: `${isFolder ? "Open" : "Download"} ${name}` },
      element("span", {}, isFolder ? `${name}/` : name),
      element("span", { className: "quiet" }, type === "file" ? bytes(size) : ""),
    );
    return element("li", {}, onPress(button, () => (isFolder ? this.#open(name) : this.#download(name))));
  }

  #open(name) {
    this.#folder = name === ".." ? this.#folder.slice(0, -1) : [...this.#folder, name];
    return this.reload();
  }

  // The gateway gives it no type that a browser would show, and the blob keeps that.
  async #download(name) {
    const href = URL.createObjectURL(await (await api.request("GET", this.#route(name))).blob());
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async #upload(files) {
    const [id, folder] = [this.#id, this.#route()];
    try {
      for (const file of files) {
        $("#files-note").textContent = `Uploading ${file.name}…`;
        await api.request("PUT", [...folder, file.name], file);
      }
    } catch (error) {
      showProblem(error);
    }
    await this.reload(id);
  }

  #route(...name) {
    return ["kernels", this.#id, "files", ...this.#folder, ...name];
  }
}
