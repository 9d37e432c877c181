// Amounts, times and kernels, in words.

export const MIB = 1024 ** 2;

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  const amount = count / 1024 ** power;
  return `${Number(amount.toFixed(power && amount < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  return whole < 3600 ? `${Math.floor(whole / 60)} min ${whole % 60} s` : roughly(whole);
}

function roughly(seconds) {
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  return seconds < 60 ? "just now" : `${roughly(seconds)} ago`;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const size = ({ memory_mib, cpus, disk_mib }) =>
  `${bytes(memory_mib * MIB)}, ${count(cpus, "processor")}, ${bytes(disk_mib * MIB)} of disk`;

export const nameOf = (kernel) => kernel.warmcell.alias ?? kernel.id.slice(0, 8);

// With its owner, if that is someone else.
export const fullNameOf = (kernel, caller) =>
  kernel.warmcell.owner === caller.owner ? nameOf(kernel) : `${kernel.warmcell.owner}'s ${nameOf(kernel)}`;

export const stateOf = (kernel) =>
  kernel.warmcell.state === "running" ? kernel.execution_state : kernel.warmcell.state;

// Those that begin with e2b. are how a gateway keeps an E2B sandbox's timeout.
export const labelsOf = (kernel) => Object.entries(kernel.warmcell.labels).filter(([key]) => !key.startsWith("e2b."));

export const sandboxOf = ({ warmcell: { backend, accelerator } }) =>
  backend === "gvisor" ? "gVisor" : `${accelerator === "tcg" ? "Emulated" : "KVM"} VM · ${backend}`;
