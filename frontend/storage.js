// What the browser keeps of one owner's scratchpads: a row for each pad, and one for each of its cells.

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

const nameFor = (owner) => `warmcell ${location.pathname} ${owner}`;
const cellsOf = (kernel) => IDBKeyRange.bound([kernel], [kernel, []]);

export class Storage {
  #database;

  static async open(owner) {
    const opening = indexedDB.open(nameFor(owner));
    opening.onupgradeneeded = () => {
      opening.result.createObjectStore("pads", { keyPath: "kernel" });
      opening.result.createObjectStore("cells", { keyPath: ["kernel", "place"] });
    };
    const storage = new Storage();
    storage.#database = await done(opening);
    storage.#database.onversionchange = () => {
      storage.#database.close();
      storage.onErased();
    };
    return storage;
  }

  static erase(owner) {
    return done(indexedDB.deleteDatabase(nameFor(owner)));
  }

  // Called when any tab erases it.
  onErased = () => {};

  async read(kernel) {
    const { pads, cells } = this.#begin("readonly");
    const [pad, found] = await Promise.all([done(pads.get(kernel)), done(cells.getAll(cellsOf(kernel)))]);
    return { pad, cells: found };
  }

  // All or nothing, so that a pad's last message is the last that its cells have had.
  async write(pad, changed, removed) {
    const { pads, cells, transaction } = this.#begin("readwrite");
    pads.put(pad);
    for (const cell of changed) cells.put(cell);
    for (const cell of removed) cells.delete([cell.kernel, cell.place]);
    transaction.commit();
    return done(transaction);
  }

  async keepOnly(isWanted) {
    const { pads, cells } = this.#begin("readwrite");
    for (const kernel of (await done(pads.getAllKeys())).filter((kernel) => !isWanted(kernel))) {
      pads.delete(kernel);
      cells.delete(cellsOf(kernel));
    }
  }

  #begin(mode) {
    const transaction = this.#database.transaction(["pads", "cells"], mode);
    return { transaction, pads: transaction.objectStore("pads"), cells: transaction.objectStore("cells") };
  }
}
