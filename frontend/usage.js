// For an admin: what each owner uses, against the quotas, and a cluster's workers.

import * as api from "./api.js";
import { Dialog, table } from "./dialog.js";
import { element, quiet } from "./dom.js";
import { MIB, bytes } from "./words.js";

const MAX_OWNERS = 200;
const mebibytes = (amount) => bytes(amount * MIB);
const FIELDS = { kernels: String, running: String, memory_mib: mebibytes, stored_mib: mebibytes };

function against(used, limit, spell) {
  const meter = element("meter", { value: used, max: limit || 1, high: 0.8 * limit, optimum: 0, ariaHidden: "true" });
  return element("span", {}, spell(used), limit ? [` of ${spell(limit)}`, meter] : null);
}

const rowOf = (name, use, limits) => [
  name,
  ...Object.entries(FIELDS).map(([field, spell]) => against(use[field], limits[field], spell)),
];

export async function showUsage() {
  const [usage, workers] = await Promise.all([api.get("usage"), api.get("workers")]);
  const owners = Object.entries(usage.owners).sort(([, one], [, other]) => other.stored_mib - one.stored_mib);
  const rows = owners.slice(0, MAX_OWNERS).map(([owner, use]) => rowOf(owner, use, usage.owner_limits));
  const workerRows = workers.map((worker) => [
    worker.url,
    worker.draining ? "Draining" : "Ready",
    against(worker.running, worker.max_running, String),
    against(worker.memory_mib, worker.max_memory_mib, mebibytes),
  ]);
  const dialog = new Dialog(
    "Usage",
    table(
      ["Owner", "Kernels", "Awake", "Memory", "Disk"],
      [rowOf(element("strong", {}, "Everyone"), usage.total, usage.limits), ...rows],
    ),
    owners.length > MAX_OWNERS && quiet(`${owners.length - MAX_OWNERS} owners who store less are left out.`),
    quiet("A kernel that is awake counts as the most memory and disk that it could come to use."),
    element("h3", {}, "Workers"),
    workers.length ? table(["Address", "State", "Awake", "Memory"], workerRows) : quiet("This gateway is one host."),
  );
  dialog.element.className = "wide";
  dialog.open();
}
