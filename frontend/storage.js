// What the browser keeps of one caller's scratchpads: a row for each pad, for each cell and for each output.

const VERSION = 1;
const MAX_DISCARDED = 100;
const KEYS = { pads: ["kernel"], cells: ["kernel", "place"], outputs: ["kernel", "place", "serial"] };

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

const nameFor = (identity) => `warmcell ${location.pathname} ${identity}`;
const discardedKey = (name) => `${name} discarded ${VERSION}`;
const beneath = (...key) => IDBKeyRange.bound(key, [...key, []]);
const versionsIn = (cell) => new Map(cell.outputs.map(({ serial, version }) => [serial, version]));

export class Storage {
  #database;
  #stored = new WeakMap(); // each cell's `versionsIn`, so that a progress bar does not write its pictures again

  static async open(identity) {
    const opening = indexedDB.open(nameFor(identity), VERSION);
    opening.onupgradeneeded = () => {
      for (const [name, keyPath] of Object.entries(KEYS)) opening.result.createObjectStore(name, { keyPath });
    };
    const storage = new Storage();
    storage.#database = await done(opening);
    storage.#database.onversionchange = () => {
      storage.#database.close();
      storage.onErased();
    };
    return storage;
  }

  static erase(identity) {
    localStorage.removeItem(discardedKey(nameFor(identity)));
    return done(indexedDB.deleteDatabase(nameFor(identity)));
  }

  // Called when any tab erases it.
  onErased = () => {};

  // Whether someone has asked to stop a kernel, and has typed nothing for it since. If so, its pad goes when it does.
  // The tab that asked may close before the answer, and another may still hold the pad, so all tabs share this.
  isDiscarded(kernel) {
    return this.#discarded().includes(kernel);
  }

  setDiscarded(kernel, isDiscarded) {
    if (isDiscarded === this.isDiscarded(kernel)) return;
    const kernels = isDiscarded ? [...this.#discarded(), kernel] : this.#discarded().filter((id) => id !== kernel);
    localStorage.setItem(discardedKey(this.#database.name), JSON.stringify(kernels.slice(-MAX_DISCARDED)));
  }

  // The pads whose kernels have gone. Each one's `goneAt` is when that was first noticed.
  async listGone(isGone) {
    const { pads, transaction } = this.#begin("readwrite");
    const all = await done(pads.getAll());
    for (const pad of all) {
      const goneAt = isGone(pad.kernel) ? (pad.goneAt ?? Date.now()) : undefined;
      if (goneAt !== pad.goneAt) pads.put(Object.assign(pad, { goneAt }));
    }
    await done(transaction);
    return all.filter(({ goneAt }) => goneAt);
  }

  async read(kernel) {
    const stores = this.#begin("readonly");
    const reading = Object.keys(KEYS).map((name) => done(stores[name].getAll(beneath(kernel))));
    const [[pad], cells, outputs] = await Promise.all(reading);
    const byPlace = new Map(cells.map((cell) => [cell.place, cell]));
    for (const output of outputs) byPlace.get(output.place)?.outputs.push(output);
    for (const cell of cells) this.#stored.set(cell, versionsIn(cell));
    return { pad, cells };
  }

  // All or nothing, so that a pad's last message is the last that its cells have had.
  async write(pad, changed, removed) {
    const { pads, cells, outputs, transaction } = this.#begin("readwrite");
    pads.put(pad);
    for (const cell of changed) {
      cells.put({ ...cell, outputs: [] });
      this.#writeOutputs(outputs, cell);
    }
    for (const { kernel, place } of removed) for (const store of [cells, outputs]) store.delete(beneath(kernel, place));
    transaction.commit();
    try {
      await done(transaction);
    } catch (error) {
      for (const cell of changed) this.#stored.delete(cell);
      throw error;
    }
  }

  async remove(kernel) {
    const stores = this.#begin("readwrite");
    for (const name in KEYS) stores[name].delete(beneath(kernel));
    await done(stores.transaction);
  }

  #discarded() {
    return JSON.parse(localStorage.getItem(discardedKey(this.#database.name))) ?? [];
  }

  #writeOutputs(store, cell) {
    const { kernel, place } = cell;
    const [before, now] = [this.#stored.get(cell), versionsIn(cell)];
    if (!before) store.delete(beneath(kernel, place));
    for (const serial of before?.keys() ?? []) if (!now.has(serial)) store.delete([kernel, place, serial]);
    for (const output of cell.outputs) {
      if (before?.get(output.serial) !== output.version) store.put({ ...output, kernel, place });
    }
    this.#stored.set(cell, now);
  }

  #begin(mode) {
    const transaction = this.#database.transaction(Object.keys(KEYS), mode);
    const stores = Object.keys(KEYS).map((name) => [name, transaction.objectStore(name)]);
    return { transaction, ...Object.fromEntries(stores) };
  }
}
