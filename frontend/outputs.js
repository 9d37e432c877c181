// Shows one output of a cell. All of it comes from the guest, and may be of any shape.

import { element, fill, frame, quiet } from "./dom.js";
import { fromHtml, fromLatex, fromMarkdown } from "./html.js";
import { bounded, textOf, withoutColours } from "./screen.js";
import { bytes, count } from "./words.js";

export const WIDGET = "application/vnd.jupyter.widget-view+json";

const MAX_SOURCE = { "text/html": 4_000_000, "text/markdown": 100_000, "text/latex": 50_000 };
const MAX_BRANCHES = 200; // of one object or array
const MAX_WIDGET_PARTS = 200;
const MAPS = /^(scatter(geo|map)|choropleth|densitymap)/;

const text = (content, className) => element("pre", { className, tabIndex: 0 }, content);

// In an <img>, an SVG runs no script and loads nothing. A PNG beside a GIF or a JPEG is only a copy of it.
function picture({ data, alt }) {
  const raster = ["image/gif", "image/jpeg", "image/png"].find((kind) => typeof data[kind] === "string");
  if (raster) return element("img", { alt, src: `data:${raster};base64,${data[raster]}` });
  if (typeof data["image/svg+xml"] !== "string") return null;
  return element("img", { alt, src: `data:image/svg+xml,${encodeURIComponent(data["image/svg+xml"].toWellFormed())}` });
}

function figure(given) {
  if (!Array.isArray(given?.data)) return null;
  if (given.data.some((trace) => MAPS.test(trace?.type))) {
    return quiet("This map would fetch its tiles or borders, so the console does not draw it. Open it in JupyterLab.");
  }
  const { frame: shown } = frame("figure.html", "A plotly figure", given);
  shown.height = Math.min(Math.max(Number(given.layout?.height) || 420, 150), 1600);
  return shown;
}

// A branch is drawn when it is first opened.
function tree(value, label = "", depth = 0) {
  const key = label && element("span", { className: "quiet" }, `${label}: `);
  if (value === null || typeof value !== "object") return element("div", {}, key, bounded(JSON.stringify(value)));
  const entries = Object.entries(value);
  const summary = element("summary", {}, key, count(entries.length, Array.isArray(value) ? "item" : "key"));
  const branch = element("details", { open: depth === 0 }, summary);
  const grow = () => {
    branch.ontoggle = null;
    branch.append(...entries.slice(0, MAX_BRANCHES).map(([name, inner]) => tree(inner, name, depth + 1)));
    if (entries.length > MAX_BRANCHES) branch.append(quiet(`[${entries.length - MAX_BRANCHES} more were cut]`));
  };
  if (depth === 0) grow();
  else branch.ontoggle = grow;
  return branch;
}

// Only to look at, which is enough for progress bars.
function widget(id, widgets, budget) {
  const state = widgets.get(id);
  if (!state || budget.left-- <= 0 || state._model_name === "OutputModel") return null;
  if (Array.isArray(state.children)) {
    const parts = state.children.map((child) => widget(String(child).replace("IPY_MODEL_", ""), widgets, budget));
    return element("div", { className: state._model_name === "HBoxModel" ? "row" : "" }, parts);
  }
  const [label, value] = [String(state.description ?? ""), state.value ?? ""];
  if (/Progress/.test(state._model_name)) {
    const [done, whole] = [value - state.min || 0, state.max - state.min || 1];
    return element("label", { className: "row" }, label, element("progress", { value: done, max: whole }));
  }
  if (/^(HTML|Label)/.test(state._model_name)) return element("div", {}, label, fromHtml(String(value)));
  return quiet(`${label} ${value} [a widget, which works only in JupyterLab]`.trim());
}

export function drawWidget(shown, { data }, widgets) {
  fill(shown, widget(data[WIDGET]?.model_id, widgets, { left: MAX_WIDGET_PARTS }));
  return shown;
}

function markup(data) {
  const readers = { "text/html": fromHtml, "text/markdown": fromMarkdown, "text/latex": fromLatex };
  for (const [kind, read] of Object.entries(readers).filter(([kind]) => typeof data[kind] === "string")) {
    if (data[kind].length > MAX_SOURCE[kind]) {
      const note = quiet(`[${bytes(data[kind].length)} of ${kind} was cut; this is its plain form]`);
      return element("div", {}, note, text(bounded(data["text/plain"] ?? data[kind]), "value"));
    }
    const shown = read(data[kind]);
    if (shown) return shown;
  }
  return null;
}

function display(output, widgets) {
  const { data } = output;
  if (widgets.has(data[WIDGET]?.model_id)) return drawWidget(element("div", { className: "widget" }), output, widgets);
  return (
    figure(data["application/vnd.plotly.v1+json"]) ??
    picture(output) ??
    markup(data) ??
    ("application/json" in data ? element("div", { className: "json" }, tree(data["application/json"])) : null) ??
    text(bounded(data["text/plain"] ?? `[${Object.keys(data).join(", ")}]`), "value")
  );
}

// Its message, what the sandbox has to say about it, and only then the frames.
function failure({ ename, evalue, traceback }) {
  const lines = traceback.map(withoutColours).filter((line) => !/^-+$/.test(line));
  const [notes, frames] = [true, false].map((wanted) =>
    lines.filter((line) => line.startsWith("warmcell: ") === wanted),
  );
  const trace = element(
    "details",
    { open: true },
    element("summary", {}, "Traceback"),
    text(bounded(frames.join("\n"))),
  );
  const message = text(bounded([evalue ? `${ename}: ${evalue}` : ename, ...notes].join("\n")), "message");
  return element(
    "div",
    { className: "failure" },
    message,
    frames.length > 1 || frames[0]?.includes("\n") ? trace : null,
  );
}

export function draw(output, widgets) {
  if (output.type === "stream") return text(textOf(output.screen), output.name);
  try {
    return output.type === "error" ? failure(output) : display(output, widgets);
  } catch (error) {
    return quiet(`[this output cannot be shown: ${error.message}]`);
  }
}
