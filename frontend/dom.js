// Small tools for the page. Strings become text nodes, so nothing is ever read as markup.

export const $ = (selector) => document.querySelector(selector);
export const $$ = (selector) => Array.from(document.querySelectorAll(selector));

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child || child === 0) made.append(child);
  return made;
}

export const quiet = (...children) => element("p", { className: "quiet" }, ...children);

// For what a poll draws again and again. Replacing it needlessly would end a selection, or take the focus.
export function fill(container, ...children) {
  const fresh = container.cloneNode();
  fresh.append(...children.flat().filter(Boolean));
  if (!fresh.isEqualNode(container)) container.replaceChildren(...fresh.childNodes);
}

let problem = null;

export function showProblem(error) {
  problem = error;
  $("#problem span").textContent = error?.message ?? "";
  $("#problem").hidden = !error;
}

// Call this when the gateway answers again.
export function dropPassingProblem() {
  if (problem?.isPassing) showProblem(null);
}

// While the action lasts, the button shows that and ignores clicks, but keeps the keyboard's focus.
export async function whileBusy(button, action, show = showProblem) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  show(null);
  try {
    await action();
  } catch (error) {
    show(error);
  } finally {
    button.ariaBusy = null;
  }
}

export function onPress(button, action, show) {
  button.addEventListener("click", () => whileBusy(button, action, show));
  return button;
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// A page of ours that has no origin. Once it has loaded, it is given `first` and the other end of `port`.
export function frame(page, title, first, onMessage = () => {}) {
  const made = element("iframe", { src: `static/${page}`, title, sandbox: "allow-scripts", loading: "lazy" });
  const mailbox = { frame: made, port: null };
  made.onload = () => {
    const { port1, port2 } = new MessageChannel();
    mailbox.port = Object.assign(port1, { onmessage: ({ data }) => onMessage(data) });
    made.contentWindow.postMessage(first, "*", [port2]);
  };
  return mailbox;
}
