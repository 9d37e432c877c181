// A shell in the kernel. It goes on when its dialog is closed, and the next one finds it again.

import * as api from "./api.js";
import { Dialog } from "./dialog.js";
import { frame, quiet } from "./dom.js";

const COMMAND = "TERM=xterm-256color exec bash -i  # the console's terminal";
const RETRY_MS = 1000;

export async function openTerminal(id, name) {
  const all = await api.get("kernels", id, "processes");
  const running = all.find(({ command, exit_code }) => command === COMMAND && exit_code === null);
  const shell = running ?? (await api.post(["kernels", id, "processes"], { command: COMMAND, pty: true }));
  const route = (...rest) => ["kernels", id, "processes", shell.id, ...rest];
  const leaving = new AbortController();
  let [typed, isSending, following, onDrawn] = ["", false, null, () => {}];

  // One request at a time, so that keys keep their order.
  async function type(input) {
    typed += input;
    if (isSending) return;
    isSending = true;
    while (typed) {
      const body = typed;
      typed = "";
      await api.request("POST", route("stdin"), body).catch(dialog.showProblem);
    }
    isSending = false;
  }

  async function follow() {
    for (let offset = 0; !leaving.signal.aborted; await new Promise((resolve) => setTimeout(resolve, RETRY_MS))) {
      try {
        for await (const event of api.events(route("output", { offset, follow: true }), leaving.signal)) {
          if (event.type === "end") return dialog.close();
          const data = Uint8Array.from(atob(event.data), (character) => character.charCodeAt(0));
          offset = event.offset + data.length;
          dialog.showProblem(null);
          await new Promise((resolve) => {
            onDrawn = resolve;
            screen.port.postMessage(data);
          });
        }
      } catch (error) {
        dialog.showProblem(error);
        if (error instanceof api.Refusal && !error.isPassing) return;
      }
    }
  }

  const screen = frame("terminal-frame.html", `A terminal in ${name}`, null, ({ input, size, isDrawn }) => {
    if (input) type(String(input));
    if (isDrawn) onDrawn();
    if (size) api.post(route("resize"), size).catch(dialog.showProblem);
    following ??= follow();
  });
  const dialog = new Dialog(
    `A terminal in ${name}`,
    screen.frame,
    quiet("Shift+Tab leaves it. The shell goes on until you exit it."),
  );
  dialog.element.className = "terminal";
  dialog.open().closed.then(() => leaving.abort());
}
