// The list of kernels, and the facts about the chosen one. Rows are updated in place, so focus stays put.

import { $, bytes, duration, element } from "./dom.js";

const rows = new Map();

export const shortId = (kernel) => kernel.id.slice(0, 8);

const stateOf = (kernel) => (kernel.warmcell.state === "running" ? kernel.execution_state : kernel.warmcell.state);
const secondsUntil = (time) => Math.max((Date.parse(time) - Date.now()) / 1000, 0);
const latency = (seconds) => (seconds === undefined ? "–" : duration(seconds));

function badge(kernel) {
  return element("span", { className: `state ${stateOf(kernel)}` }, stateOf(kernel));
}

function footprint({ warmcell: about }) {
  return about.state === "suspended" ? `${bytes(about.suspended_bytes)} on disk` : bytes(about.usage.memory_bytes);
}

function countdown({ warmcell: about }) {
  const time = about.suspends_at ?? about.expires_at;
  return [about.suspends_at || !time ? "Sleeps in" : "Expires in", time ? duration(Math.max(secondsUntil(time), 1)) : "–"];
}

export function showList(kernels, chosen, choose) {
  const ids = new Set(kernels.map((kernel) => kernel.id));
  for (const [id, row] of rows) if (!ids.has(id) && rows.delete(id)) row.parentElement.remove();
  const manyOwners = new Set(kernels.map((kernel) => kernel.warmcell.owner)).size > 1;
  for (const kernel of kernels) {
    if (!rows.has(kernel.id)) {
      rows.set(kernel.id, element("button", { onclick: () => choose(kernel.id) }));
      $("#kernels").append(element("li", {}, rows.get(kernel.id)));
    }
    const row = rows.get(kernel.id);
    const notes = [manyOwners && kernel.warmcell.owner, kernel.warmcell.image, footprint(kernel)].filter(Boolean);
    row.ariaCurrent = String(kernel.id === chosen);
    row.replaceChildren(
      element("code", {}, shortId(kernel)),
      badge(kernel),
      element("span", { className: "quiet" }, notes.join(" · ")),
    );
  }
  const asleep = kernels.filter((kernel) => kernel.warmcell.state === "suspended").length;
  $("#summary").textContent = kernels.length ? `${kernels.length - asleep} awake · ${asleep} asleep` : "";
}

export function showFacts(kernel) {
  const about = kernel.warmcell;
  const facts = [
    ["Backend", `${about.backend} · ${about.accelerator}`],
    ["Memory", footprint(kernel)],
    countdown(kernel),
    ["Started in", latency(about.latency.start)],
    ["Resumed in", latency(about.latency.resume)],
  ];
  $("#kernel-name").replaceChildren(element("code", { title: kernel.id }, shortId(kernel)), badge(kernel));
  $("#facts").replaceChildren(
    ...facts.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))),
  );
  const [was, now] = about.state === "suspended" ? [$("#suspend"), $("#resume")] : [$("#resume"), $("#suspend")];
  const hadFocus = document.activeElement === was;
  [was.hidden, now.hidden] = [true, false];
  if (hadFocus) now.focus();
  $("#interrupt").hidden = stateOf(kernel) !== "busy";
}
