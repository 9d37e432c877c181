// A guest's HTML and Markdown, as new nodes of our own. None of them loads, runs or links to anything.

import { element, quiet } from "./dom.js";
import { count } from "./words.js";

const MAX_DEPTH = 50;
const MAX_ELEMENTS = 20_000; // a browser takes seconds to lay out a larger table
const MAX_RULES = 20_000;
const MAX_SEARCHES = 200; // by selectors other than a plain id

const INERT = new Set(
  `b blockquote br caption code dd del details div dl dt em h1 h2 h3 h4 h5 h6 hr i kbd li mark ol p pre s small span
  strong sub summary sup table tbody td tfoot th thead tr u ul`.split(/\s+/),
);
const NOT_TEXT = new Set(["script", "style", "template", "noscript", "iframe", "svg", "title"]);
const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,/;

// What pandas' Styler sets. None of these can move anything out of its box.
const PROPERTIES =
  /^(color|background-(color|image)|font-(style|weight)|text-(align|decoration-line)|border-\w+-(color|style)|white-space.*)$/;
const PLAIN_VALUE = /^([\w\s#%.,)-]|(?<=\b(rgba?|hsla?|linear-gradient))\()*$/;
const PLAIN_SELECTOR = /^[\w\s#.>-]+$/;
const MATH =
  /(```[^]*?```|`[^`\n]*`|\\\$)|\$\$([^]+?)\$\$|\\\[([^]+?)\\\]|\$(?=\S)([^$\n]+?)(?<=\S)\$(?!\d)|\\\((.+?)\\\)/g;

// A sheet that no document has adopted fetches nothing.
function rulesIn(css) {
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(css);
  return Array.from(sheet.cssRules).filter((rule) => rule instanceof CSSStyleRule);
}

// The declarations for each of the guest's elements, in their order.
function stylesIn(content) {
  const [found, byId] = [
    new Map(),
    new Map(Array.from(content.querySelectorAll("[id]"), (node) => [`#${node.id}`, node])),
  ];
  const add = (node, style) => node && found.set(node, [...(found.get(node) ?? []).slice(-20), style]);
  const rules = Array.from(content.querySelectorAll("style")).flatMap((style) => rulesIn(style.textContent));
  let searches = MAX_SEARCHES;
  for (const { selectorText, style } of rules.slice(0, MAX_RULES)) {
    for (const selector of selectorText.split(", ")) {
      if (/^#[\w-]+$/.test(selector)) add(byId.get(selector), style);
      else if (PLAIN_SELECTOR.test(selector) && searches-- > 0)
        content.querySelectorAll(selector).forEach((node) => add(node, style));
    }
  }
  for (const node of Array.from(content.querySelectorAll("[style]")).slice(0, MAX_RULES)) {
    add(node, rulesIn(`a { ${Element.prototype.getAttribute.call(node, "style")} }`)[0]?.style ?? []);
  }
  return found;
}

function paint(copy, styles = []) {
  for (const style of styles) {
    for (const property of Array.from(style).filter((property) => PROPERTIES.test(property))) {
      const value = style.getPropertyValue(property);
      if (PLAIN_VALUE.test(value)) copy.style.setProperty(property, value);
    }
  }
}

// What stands for an element that would load something or take input.
function standInFor(node) {
  const attribute = (name) => node.getAttribute(name) ?? "";
  switch (node.localName) {
    case "img":
      if (PICTURE.test(attribute("src"))) return element("img", { src: attribute("src"), alt: attribute("alt") });
      return `[${attribute("alt") || "a picture"}, which is not fetched]`;
    case "audio":
    case "video":
      return `[${node.localName}, which plays only in JupyterLab]`;
    case "progress":
      return element("progress", { value: Math.max(node.position ?? 0, 0) });
    case "input":
      return attribute("type") === "checkbox" ? (node.hasAttribute("checked") ? "☑" : "☐") : "";
  }
  return null;
}

function rebuilt(node, walk, depth) {
  if (walk.elementsLeft < 0) return [];
  if (node.nodeType === Node.TEXT_NODE) return [node.data];
  if (node.nodeType !== Node.ELEMENT_NODE || NOT_TEXT.has(node.localName) || depth > MAX_DEPTH) return [];
  if (--walk.elementsLeft < 0) return [];
  const standIn = standInFor(node);
  if (standIn !== null) return [standIn];
  const children = Array.from(node.childNodes).flatMap((child) => rebuilt(child, walk, depth + 1));
  const href = node.localName === "a" ? node.getAttribute("href") : "";
  if (/^https?:/.test(href) && href !== node.textContent) return [...children, ` (${href})`];
  if (!INERT.has(node.localName)) return children;
  const copy = element(node.localName, {}, children);
  paint(copy, walk.styles.get(node));
  if (node.localName === "ol") copy.start = node.start ?? 1;
  if (copy instanceof HTMLTableCellElement) {
    Object.assign(copy, { colSpan: node.colSpan, rowSpan: node.rowSpan });
    if (/^(left|center|right)$/.test(node.align)) copy.style.textAlign ||= node.align;
  }
  return [copy];
}

export function fromHtml(html) {
  const { content } = element("template", { innerHTML: html }); // it is in a document that loads nothing
  const walk = { styles: stylesIn(content), elementsLeft: MAX_ELEMENTS };
  const nodes = Array.from(content.childNodes).flatMap((child) => rebuilt(child, walk, 0));
  if (walk.elementsLeft < 0) nodes.unshift(quiet(`[this was cut after ${count(MAX_ELEMENTS, "element")} of HTML]`));
  const shown = element("div", { className: "html", tabIndex: 0 }, nodes);
  // Its colours were chosen for a white page.
  shown.classList.toggle("paper", !!shown.querySelector("[style*=color], [style*=background]"));
  return shown.textContent.trim() || shown.querySelector("img, progress") ? shown : null;
}

// As MathML, which needs no font and no style. Unless it is trusted, KaTeX makes no link and no picture.
function formula(tex, displayMode) {
  const shown = element("span");
  try {
    katex.render(tex, shown, { displayMode, output: "mathml", strict: "ignore", trust: false, maxSize: 20 });
  } catch (error) {
    return element("code", { title: error.message }, tex);
  }
  return shown;
}

// Formulas are taken out first, since Markdown would read their underscores and backslashes.
function withMath(source, render) {
  const formulas = [];
  const rest = source.replace(MATH, (whole, code, display, alsoDisplay, inline, alsoInline) => {
    if (code) return whole;
    return `\ue000${formulas.push(formula(display ?? alsoDisplay ?? inline ?? alsoInline, !(inline ?? alsoInline))) - 1}\ue001`;
  });
  const shown = render(rest);
  const texts = shown ? document.createNodeIterator(shown, NodeFilter.SHOW_TEXT) : null;
  const found = [];
  for (let text = texts?.nextNode(); text; text = texts.nextNode()) if (text.data.includes("\ue000")) found.push(text);
  for (const text of found) {
    text.replaceWith(
      ...text.data.split(/\ue000(\d+)\ue001/).map((part, place) => (place % 2 ? (formulas[part] ?? "") : part)),
    );
  }
  return shown;
}

export const fromMarkdown = (source) => withMath(source, (text) => fromHtml(marked.parse(text, { mangle: false })));

export function fromLatex(source) {
  const box = (...content) => element("div", { className: "html", tabIndex: 0 }, ...content);
  return /\$|\\[[(]/.test(source) ? withMath(source, box) : box(formula(source, true));
}
