// The chosen kernel's /workspace. Looking at it neither wakes the kernel nor keeps it awake.

import * as api from "./api.js";
import { confirmed } from "./dialog.js";
import { $, download, element, onPress, showProblem } from "./dom.js";
import { bytes } from "./words.js";

const MAX_SHOWN = 500;
const HINT = "Drop a file anywhere to put it here.";

export class Files {
  #id = null;
  #folder = [];
  #rows = new Map(); // by type and name. They are kept, so that the focus stays put
  #isLooking = false;
  #uploads = 0;

  constructor() {
    $("#upload").onclick = () => $("#picker").click();
    $("#picker").onchange = ({ target }) => {
      this.#upload(Array.from(target.files));
      target.value = "";
    };
    const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
    const highlight = (on) => $("#files-note").classList.toggle("over", on);
    // In the capturing phase, or the editor would paste the file's text.
    for (const name of ["dragover", "dragleave", "drop"]) {
      const listener = (event) => {
        if (!carriesFiles(event)) return;
        event.preventDefault();
        event.stopPropagation();
        highlight(name === "dragover");
        if (name === "drop" && this.#id) this.#takeDrop(event.dataTransfer);
      };
      document.addEventListener(name, listener, true);
    }
  }

  show(id) {
    [this.#id, this.#folder] = [id, []];
    this.#list([]);
    this.#say("Loading…");
  }

  async look() {
    if (!this.#id || this.#isLooking) return;
    const [id, folder] = [this.#id, this.#folder];
    this.#isLooking = true;
    const entries = await api.get("kernels", id, "glance", { path: folder.join("/") }).catch((error) => error);
    this.#isLooking = false;
    if (id !== this.#id || folder !== this.#folder) return this.look();
    if (entries === null)
      return this.#say(`The kernel is asleep. Resume it to see ${this.#rows.size ? "any changes" : "its files"}.`);
    if (entries.status === 404 && folder.length) return this.#open("..");
    if (entries instanceof Error)
      return entries.isPassing || this.#say(`The files cannot be listed: ${entries.message}`);
    this.#list([...(folder.length ? [{ name: "..", type: "folder" }] : []), ...entries.slice(0, MAX_SHOWN)]);
    if (entries.length > MAX_SHOWN) this.#say(`Only the first ${MAX_SHOWN} are shown. ${HINT}`);
    else this.#say(entries.length ? HINT : `No files yet. ${HINT}`);
  }

  #say(words) {
    if (!this.#uploads && $("#files-note").textContent !== words) $("#files-note").textContent = words;
  }

  #list(entries) {
    const [list, before] = [$("#files"), this.#rows];
    const hadFocus = list.contains(document.activeElement);
    this.#rows = new Map(
      entries.map(({ name, type }) => [type + name, before.get(type + name) ?? this.#row(name, type)]),
    );
    for (const [key, row] of before) if (!this.#rows.has(key)) row.remove();
    entries.forEach(({ name, type, size }, place) => {
      const row = this.#rows.get(type + name);
      row.querySelector(".quiet").textContent = type === "file" ? bytes(size) : "";
      if (!row.isConnected) list.insertBefore(row, list.children[place] ?? null);
    });
    $("#folder").textContent = this.#folder.map((name) => `${name}/`).join("");
    if (hadFocus && !list.contains(document.activeElement)) (list.querySelector("button") ?? $("#upload")).focus();
  }

  #row(name, type) {
    const isFolder = type === "folder";
    const button = element(
      "button",
      { className: "plain", title: `${isFolder ? "Open" : "Download"} ${name}` },
      element("span", {}, isFolder ? `${name}/` : name),
      element("span", { className: "quiet" }),
    );
    return element(
      "li",
      {},
      onPress(button, () => this.#use(name, type)),
    );
  }

  async #use(name, type) {
    const query = { path: [...this.#folder, name].join("/"), follow_links: true };
    const target = type === "link" ? await api.get("kernels", this.#id, "stat", query) : { type };
    return target.type === "folder" ? this.#open(name) : this.#download(name);
  }

  #open(name) {
    this.#folder = name === ".." ? this.#folder.slice(0, -1) : [...this.#folder, name];
    return this.look();
  }

  // The gateway gives it no type that a browser would show, and the blob keeps that.
  async #download(name) {
    download(await (await api.request("GET", ["kernels", this.#id, "files", ...this.#folder, name])).blob(), name);
  }

  #takeDrop({ items, files }) {
    const folder = Array.from(items, (item) => item.webkitGetAsEntry()).find((entry) => entry?.isDirectory);
    if (folder) showProblem(new Error(`${folder.name} is a folder. Drop its files, or an archive of it.`));
    else this.#upload(Array.from(files));
  }

  async #upload(files) {
    const [id, folder] = [this.#id, this.#folder];
    const orNull = (error) => (error.status === 404 ? null : Promise.reject(error));
    this.#uploads++;
    try {
      for (const file of files) {
        $("#files-note").textContent = `Uploading ${file.name}…`;
        const old = await api.get("kernels", id, "stat", { path: [...folder, file.name].join("/") }).catch(orNull);
        const loss = old && `The kernel has one of ${bytes(old.size)}, and yours has ${bytes(file.size)}.`;
        if (old && !(await confirmed(`Replace ${file.name}?`, loss, "Replace it"))) continue;
        await api.request("PUT", ["kernels", id, "files", ...folder, file.name], file);
      }
    } catch (error) {
      showProblem(error);
    }
    this.#uploads--;
    await this.look();
  }
}
