// The heading of the chosen kernel, and the facts about it.

import { Dialog, table, terms } from "./dialog.js";
import { $, element, fill, quiet } from "./dom.js";
import { addressOf, badge } from "./kernels.js";
import { ago, bytes, count, duration, fullNameOf, labelsOf, nameOf, sandboxOf, size } from "./words.js";

const secondsUntil = (time) => Math.max((Date.parse(time) - Date.now()) / 1000, 1);
const latency = (seconds) => (seconds === undefined ? "–" : duration(seconds));
const moment = (time) => new Date(time).toLocaleString();

function footprint(about) {
  return about.state === "suspended"
    ? ["On disk", bytes(about.suspended_bytes)]
    : ["Memory", bytes(about.usage.memory_bytes)];
}

function countdown(about) {
  const time = about.suspends_at ?? about.expires_at;
  return [about.suspends_at || !time ? "Sleeps in" : "Expires in", time ? duration(secondsUntil(time)) : "–"];
}

export function showFacts(kernel, parent, caller) {
  const about = kernel.warmcell;
  const doors = about.allow.length + Object.keys(about.services).length;
  const origin = parent ? element("a", { href: addressOf(parent.id) }, nameOf(parent)) : about.parent?.slice(0, 8);
  fill($("#kernel-name button"), fullNameOf(kernel, caller));
  fill($("#kernel-name > span"), badge(kernel));
  fill(
    $("#about"),
    element(
      "span",
      {},
      `Made ${ago(about.created_at)}, used ${ago(kernel.last_activity)}`,
      origin && [". A fork of ", origin],
    ),
    labelsOf(kernel).map((pair) => element("code", { className: "label" }, pair.join("="))),
    about.waiting_for && element("span", { className: "bad" }, `Paused, waiting for ${about.waiting_for}`),
    about.memory_lost && element("span", { className: "bad" }, "Its variables were lost"),
  );
  const facts = [
    ["Sandbox", sandboxOf(kernel)],
    ["Network", doors ? count(doors, "door") : "None"],
    footprint(about),
    countdown(about),
    ["Started in", latency(about.latency.start)],
    ["Resumed in", latency(about.latency.resume)],
  ];
  fill($("#facts"), terms(facts));
  const [was, now] = about.state === "suspended" ? [$("#suspend"), $("#resume")] : [$("#resume"), $("#suspend")];
  const hadFocus = document.activeElement === was;
  [was.hidden, now.hidden] = [true, false];
  if (hadFocus) now.focus();
}

export function showDetails(kernel, name) {
  const about = kernel.warmcell;
  const doors = [
    ...about.allow.map((host) => ["Its proxy", host, ""]),
    ...Object.entries(about.services).map(([service, { url, methods }]) => [
      `The service ${service}`,
      url,
      methods.join(", "),
    ]),
  ];
  const details = [
    ["Id", kernel.id],
    ["Owner", about.owner],
    ["Image", about.image],
    ["Size", size(about.size)],
    ["Saved state", about.start_from],
    ["Datasets", about.datasets.map((dataset) => `/data/${dataset}`).join(", ")],
    ["Made", moment(about.created_at)],
    ["Last used", moment(kernel.last_activity)],
    ["Stored", bytes(about.usage.disk_bytes)],
    ["Processor time", duration(about.usage.cpu_seconds)],
    ["Worker", about.worker],
  ];
  new Dialog(
    `About ${name}`,
    element("h3", {}, "Doors"),
    doors.length ? table(["Through", "It reaches", "Methods"], doors) : quiet("None is open, so it can reach nothing."),
    element("h3", {}, "Details"),
    element("dl", {}, terms(details.filter(([, value]) => value))),
  ).open();
}
