// Small tools for the page. Strings become text nodes, so nothing is ever read as markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showProblem(error) {
  $("#problem span").textContent = error instanceof TypeError ? "The gateway could not be reached." : error.message;
  $("#problem").hidden = false;
}

// While the action lasts, the button shows that and ignores clicks, but keeps the keyboard's focus.
export function onPress(button, action) {
  button.addEventListener("click", async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    $("#problem").hidden = true;
    try {
      await action();
    } catch (error) {
      showProblem(error);
    } finally {
      button.ariaBusy = null;
    }
  });
  return button;
}

export function confirmed(question, consequence, verb) {
  const dialog = $("#confirm");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = consequence;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "no";
  dialog.onclick = ({ target }) => target.value && dialog.close(target.value);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  const amount = count / 1024 ** power;
  return `${amount.toFixed(power && amount < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return whole < 48 * 3600 ? `${Math.round(whole / 3600)} h` : `${Math.round(whole / 86400)} days`;
}
