// The kernels that have gone while this browser still has their cells, which may be the only copy of that code.

import { $, element, fill } from "./dom.js";
import { addressOf } from "./kernels.js";

const KEPT_MS = 30 * 24 * 3600 * 1000;

// Returns how many there are.
export async function showEnded(storage, isGone) {
  const ended = [];
  for (const pad of await storage.listGone(isGone)) {
    if (storage.isDiscarded(pad.kernel) || Date.now() - pad.goneAt > KEPT_MS) await storage.remove(pad.kernel);
    else if (!pad.isEmpty) ended.push(pad);
  }
  ended.sort((one, other) => other.savedAt - one.savedAt);
  const links = ended.map(({ kernel, name }) => element("a", { href: addressOf(kernel) }, name || kernel.slice(0, 8)));
  fill($("#ended div"), links);
  $("#ended").hidden = !ended.length;
  return ended.length;
}
