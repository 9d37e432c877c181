// Dialogs. Each is made when it is opened, and is gone once it is closed.

import { element, onPress, quiet, whileBusy } from "./dom.js";

export class Dialog {
  #problem = element("p", { className: "bad", role: "alert" });
  #buttons = element("div", { className: "row buttons" });
  #leave = element("button", { type: "button", onclick: () => this.close() }, "Close");
  body = element("div", { className: "fields" });

  constructor(title, ...content) {
    this.body.append(...content.filter(Boolean));
    this.#buttons.append(this.#leave);
    this.form = element("form", {}, element("h2", {}, title), this.body, this.#problem, this.#buttons);
    this.form.onsubmit = (event) => event.preventDefault();
    this.element = element("dialog", { ariaLabel: title }, this.form);
    this.closed = new Promise((resolve) => (this.element.onclose = resolve)).then(() => this.element.remove());
  }

  showProblem = (error) => void (this.#problem.textContent = error?.message ?? "");

  // The button that Enter presses. If its action fails, the dialog stays open and says why.
  submit(verb, action, { className = "primary", closes = true } = {}) {
    const button = element("button", { className }, verb);
    const act = async () => {
      await action(new FormData(this.form));
      if (closes) this.close();
    };
    this.form.addEventListener("submit", () => whileBusy(button, act, this.showProblem));
    if (closes) this.#leave.textContent = "Cancel";
    this.#buttons.append(button);
    return this;
  }

  button(properties, words, action) {
    return onPress(element("button", { type: "button", ...properties }, words), action, this.showProblem);
  }

  open() {
    document.body.append(this.element);
    this.element.showModal();
    return this;
  }

  close() {
    this.element.close();
  }
}

export async function confirmed(question, consequence, verb) {
  let answer = false;
  await new Dialog(question, quiet(consequence)).submit(verb, () => (answer = true), { className: "danger" }).open()
    .closed;
  return answer;
}

export function field(label, name, properties = {}, tag = "input") {
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: false };
  return element("label", {}, element("span", {}, label), element(tag, { name, ...plain, ...properties }));
}

// `options` are pairs of a value and its words.
export function choice(label, name, options) {
  const made = field(label, name, {}, "select");
  made.lastChild.append(...options.map(([value, words]) => new Option(words, value)));
  return made;
}

export function table(heading, rows) {
  const row = (tag) => (cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, cell)),
    );
  const whole = element(
    "table",
    {},
    element("thead", {}, row("th")(heading)),
    element("tbody", {}, rows.map(row("td"))),
  );
  return element("div", { className: "table", tabIndex: 0 }, whole);
}

export const terms = (pairs) =>
  pairs.map(([term, value]) => element("div", {}, element("dt", {}, term), element("dd", {}, value)));
