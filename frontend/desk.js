// What a caller who has signed in sees: it follows the gateway, and says what the buttons do.

import * as api from "./api.js";
import { confirmed } from "./dialog.js";
import { $, $$, download, dropPassingProblem, fill, onPress } from "./dom.js";
import { showEnded } from "./ended.js";
import { showDetails, showFacts } from "./facts.js";
import { Files } from "./files.js";
import { KernelList, addressOf } from "./kernels.js";
import { notebookOf } from "./notebook.js";
import { Scratchpad } from "./scratchpad.js";
import { openTerminal } from "./terminal.js";
import * as tools from "./tools.js";
import { showUsage } from "./usage.js";
import { fullNameOf, nameOf } from "./words.js";

const POLL_MS = 1000;
const LIST_MS = 5; // for each kernel, between readings of the whole list
const EXAMPLE = `import numpy as np, pandas as pd

days = pd.date_range("2025-01-01", periods=180)
steps = np.random.default_rng(7).normal(0.3, 2, (180, 3))
sales = pd.DataFrame(100 + steps.cumsum(axis=0), days, ["North", "South", "West"])
sales.to_csv("sales.csv")
sales.plot(title="Daily sales", figsize=(8, 2.8));`;

const chosenInAddress = () => location.hash.match(/^#kernel=([0-9a-f-]{36})$/)?.[1] ?? null;

export class Desk {
  #kernels = new Map();
  #chosen = null;
  #listedAt = 0;
  #latest = 0;
  #endedCount = 0;

  // `page` has `showOnly`, `showOutage` and `onRefused`.
  constructor(caller, storage, page) {
    Object.assign(this, { caller, storage, page });
    this.list = new KernelList(caller);
    this.files = new Files();
    this.scratchpad = new Scratchpad(storage, () => this.refresh());
    $("#usage").hidden = !caller.admin;
    for (const control of $$("[data-owners]")) control.classList.toggle("away", !!caller.kernel);
    this.#wire();
  }

  async start(kernels) {
    const newest = kernels.findLast(
      ({ id, warmcell }) => warmcell.owner === this.caller.owner || id === this.caller.kernel,
    );
    if (!chosenInAddress() && newest) history.replaceState(null, "", addressOf(newest.id));
    this.#chosen = chosenInAddress();
    this.#take(kernels);
    await this.#listEnded();
    await this.followAddress();
    if (this.scratchpad.pad?.cells.length) this.scratchpad.revealEditor();
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      if (!document.hidden) await this.refresh();
    }
  }

  // The chosen kernel is always the one in the address.
  async followAddress() {
    const id = (this.#chosen = chosenInAddress());
    if (id && !this.#kernels.has(id)) {
      await this.scratchpad.show(null);
      await this.refresh(); // it may be newer than our list
      if (id !== this.#chosen) return;
    }
    this.files.show(id);
    this.#draw();
    this.list.choose(id);
    await this.scratchpad.show(id);
    await this.refresh();
  }

  async refresh({ all = false } = {}) {
    const [ticket, id] = [++this.#latest, this.#chosen];
    try {
      if (all || !this.#kernels.has(id) || Date.now() - this.#listedAt > LIST_MS * this.#kernels.size) {
        const kernels = await api.get("kernels");
        if (ticket === this.#latest && this.#take(kernels)) this.#listEnded();
      } else {
        const kernel = await api.get("kernels", id);
        if (ticket === this.#latest) this.#note(kernel);
      }
      if (this.page.showOutage(null)) dropPassingProblem();
      this.#draw();
      if (this.#kernels.has(this.#chosen)) this.files.look();
    } catch (error) {
      if (error.status === 404) await this.refresh({ all: true });
      else if (error.status === 401) this.page.onRefused();
      else this.page.showOutage(error);
    }
  }

  // Returns whether any kernel has come or gone.
  #take(kernels) {
    const before = this.#kernels;
    [this.#kernels, this.#listedAt] = [new Map(kernels.map((kernel) => [kernel.id, kernel])), Date.now()];
    this.list.show(this.#kernels);
    return before.size !== kernels.length || kernels.some(({ id }) => !before.has(id));
  }

  async #listEnded() {
    this.#endedCount = await showEnded(this.storage, (id) => !this.#kernels.has(id));
    this.#draw();
  }

  #note(kernel) {
    this.#kernels.set(kernel.id, kernel);
    this.list.update(kernel, this.#kernels.get(kernel.warmcell.parent));
  }

  #draw() {
    const kernel = this.#kernels.get(this.#chosen);
    this.page.showOnly(this.#kernels.size || this.#chosen || this.#endedCount ? "desk" : "welcome");
    $("#unchosen").hidden = !!this.#chosen;
    $("#kernel").hidden = !this.#chosen;
    $("#gone").hidden = !!kernel;
    $("#kernel-name button").disabled = !kernel || !!this.caller.kernel;
    for (const part of $$("[data-living]")) part.hidden = !kernel;
    document.title = kernel ? `${nameOf(kernel)} · warmcell` : "warmcell";
    this.scratchpad.follow(this.#kernels);
    if (kernel) return showFacts(kernel, this.#kernels.get(kernel.warmcell.parent), this.caller);
    fill($("#kernel-name button"), this.scratchpad.pad?.name || this.#chosen?.slice(0, 8));
    fill($("#kernel-name > span"));
  }

  // Returns what opens a kernel that is being made, unless its maker has by then gone elsewhere or typed on.
  #opener() {
    const { scratchpad } = this;
    const whereabouts = () => [this.#chosen, scratchpad.edits].join();
    const before = whereabouts();
    return async (kernel) => {
      this.#latest++; // a list that is on its way may lack it
      this.#note(kernel);
      if (whereabouts() !== before) return null;
      history.pushState(null, "", addressOf(kernel.id));
      await this.followAddress();
      scratchpad.editor.focus();
      return scratchpad.pad?.kernel === kernel.id ? scratchpad.pad : null;
    };
  }

  async #stop(id) {
    this.storage.setDiscarded(id, true);
    try {
      await api.request("DELETE", ["kernels", id]);
    } catch (error) {
      if (error.status) this.storage.setDiscarded(id, false); // with no answer, it may have been stopped all the same
      throw error;
    }
    await this.#forget(id);
  }

  async #forget(id) {
    await this.scratchpad.erase(id);
    if (id === this.#chosen) {
      history.replaceState(null, "", location.pathname);
      await this.followAddress();
    }
    await this.#listEnded();
    if (!this.#chosen) ($("#kernels [tabindex='0']") ?? $("main > :not([hidden]) button")).focus();
  }

  #wire() {
    const create = () => api.post(["kernels"]).then(this.#opener());
    // Each is given the kernel that was chosen when it was pressed.
    const actions = {
      "#suspend": ({ id }) => api.post(["kernels", id, "suspend"]),
      "#resume": ({ id }) => api.post(["kernels", id, "resume"]),
      "#fork": ({ id }) => api.post(["kernels", id, "fork"]).then(this.#opener()),
      "#restart": async ({ id }, name) => {
        const loss = "Its variables are cleared. Its files stay.";
        if (await confirmed(`Restart ${name}?`, loss, "Restart it")) await api.post(["kernels", id, "restart"]);
      },
      "#stop": async ({ id }, name) => {
        const loss = "Its variables, files and cells are removed for good.";
        if (await confirmed(`Stop ${name}?`, loss, "Stop it")) await this.#stop(id);
      },
      "#kernel-name button": tools.rename,
      "#checkpoints": ({ id }, name) => tools.checkpoints(id, name),
      "#save": tools.saveState,
      "#install": ({ id }, name) => tools.install(id, name),
      "#terminal": ({ id }, name) => openTerminal(id, name),
      "#preview": ({ id }, name) => tools.preview(id, name),
      "#details": showDetails,
    };
    for (const [selector, action] of Object.entries(actions)) {
      onPress($(selector), async () => {
        const kernel = this.#kernels.get(this.#chosen);
        await action(kernel, fullNameOf(kernel, this.caller));
        await this.refresh();
      });
    }
    for (const button of $$("[data-create]")) onPress(button, create);
    for (const button of $$("[data-options]"))
      onPress(button, () => tools.createWithOptions(this.caller, this.#opener()));
    onPress($("#example"), () => create().then((pad) => pad?.run(EXAMPLE)));
    onPress($("#gone button"), async () => {
      const [id, loss] = [this.#chosen, "Its cells are removed from this browser for good."];
      if (await confirmed("Forget this kernel?", loss, "Forget its cells")) await this.#forget(id);
    });
    onPress($("#usage"), showUsage);
    onPress($("#download"), () => {
      const kernel = this.#kernels.get(this.#chosen);
      download(notebookOf(this.scratchpad.pad, kernel?.name), `${this.scratchpad.pad.name || "scratchpad"}.ipynb`);
    });
    matchMedia("(max-width: 46rem)").onchange = () => this.list.reveal();
  }
}
