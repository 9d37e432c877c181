// The list of kernels. A row is drawn again only when its words change, and the arrow keys move among them.

import { $, element } from "./dom.js";
import { ago, labelsOf, nameOf, stateOf } from "./words.js";

const FEW = 4; // with no more than this, there is no need to search

export const badge = (kernel) => element("span", { className: `state ${stateOf(kernel)}` }, stateOf(kernel));
export const addressOf = (id) => `#kernel=${id}`;

export class KernelList {
  #rows = new Map();
  #chosen = null;

  constructor(caller) {
    this.caller = caller;
    $("#filter [value=mine]").hidden = !caller.admin;
    $("#finder").oninput = () => this.#filter();
    $("nav").onkeydown = (event) => this.#move(event);
  }

  // They come by id, oldest first, and are shown the other way.
  show(byId) {
    const kernels = Array.from(byId.values());
    for (const [id, { item }] of this.#rows) if (!byId.has(id) && this.#rows.delete(id)) item.remove();
    for (const kernel of kernels) this.update(kernel, byId.get(kernel.warmcell.parent));
    const asleep = kernels.filter((kernel) => kernel.warmcell.state === "suspended").length;
    $("#summary").textContent = kernels.length ? `${kernels.length - asleep} awake · ${asleep} asleep` : "";
    $("#finder").hidden = kernels.length <= FEW && !$("#search").value && $("#filter").value === "all";
    this.#filter();
  }

  update(kernel, parent) {
    const { owner, image } = kernel.warmcell;
    const row = this.#rows.get(kernel.id) ?? this.#add(kernel.id);
    const labels = labelsOf(kernel).map((pair) => pair.join("="));
    const origin = kernel.warmcell.parent && `fork of ${parent ? nameOf(parent) : kernel.warmcell.parent.slice(0, 8)}`;
    const notes = [
      [owner !== this.caller.owner && owner, `used ${ago(kernel.last_activity)}`],
      [origin, ...labels],
    ];
    const lines = notes.map((some) => some.filter(Boolean).join(" · ")).filter(Boolean);
    const words = [nameOf(kernel), stateOf(kernel), ...lines].join("\n");
    row.kernel = kernel;
    if (row.words === words) return;
    Object.assign(row, {
      words,
      searched: [nameOf(kernel), kernel.id, owner, image, ...labels].join("\n").toLowerCase(),
    });
    row.link.replaceChildren(
      element("strong", {}, nameOf(kernel)),
      badge(kernel),
      ...lines.map((line) => element("span", { className: "quiet" }, line)),
    );
  }

  choose(id) {
    this.#chosen = id;
    for (const [other, { link }] of this.#rows) link.ariaCurrent = other === id ? "true" : null;
    this.#filter();
    this.reveal();
  }

  // Within the list alone, so that the page stays where it is.
  reveal() {
    const [list, item] = [$("#kernels"), this.#rows.get(this.#chosen)?.item];
    if (!item || item.hidden) return;
    const [outer, inner] = [list.getBoundingClientRect(), item.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > outer.bottom) list.scrollTop += inner.top - outer.top - 4;
  }

  #add(id) {
    const link = element("a", { href: addressOf(id), tabIndex: -1, ariaCurrent: id === this.#chosen ? "true" : null });
    const row = { link, item: element("li", {}, link) };
    this.#rows.set(id, row);
    $("#kernels").prepend(row.item);
    return row;
  }

  #filter() {
    const [terms, kind] = [$("#search").value.toLowerCase().split(/\s+/), $("#filter").value];
    const shown = [];
    for (const row of this.#rows.values()) {
      const { state, owner } = row.kernel.warmcell;
      const kinds = ["all", state === "suspended" ? "asleep" : "awake", owner === this.caller.owner && "mine"];
      const isShown = kinds.includes(kind) && terms.every((term) => row.searched.includes(term));
      if (row.item.hidden === isShown) row.item.hidden = !isShown;
      if (isShown) shown.push(row);
    }
    $("#no-match").hidden = shown.length > 0 || !this.#rows.size;
    // The list is one stop for the Tab key.
    const stop = shown.find((row) => row.kernel.id === this.#chosen) ?? shown.at(-1);
    for (const link of $("#kernels").querySelectorAll("[tabindex='0']")) if (link !== stop?.link) link.tabIndex = -1;
    if (stop) stop.link.tabIndex = 0;
  }

  #move(event) {
    const links = Array.from($("#kernels").querySelectorAll("li:not([hidden]) a"));
    const place = links.indexOf(event.target);
    const steps = {
      ArrowDown: place + 1,
      ...(place < 0 ? {} : { ArrowUp: place - 1, Home: 0, End: links.length - 1 }),
    };
    if (!(event.key in steps) || (place < 0 && event.target !== $("#search"))) return;
    event.preventDefault();
    links[steps[event.key]]?.focus();
  }
}
