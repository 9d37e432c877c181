// A stream's text as a terminal would leave it, within limits. It is a plain object, so that it can be stored.

import { count } from "./words.js";

const HEAD_LINES = 1000; // that are kept however much follows
const MAX_LINES = 6000;
const MAX_LINE = 20_000;
const MAX_CHARACTERS = 1_000_000;
const TOKENS = /[^\r\n\b\x1b]+|\x1b\[([0-?]*)[ -/]*([@-~])|[^]/g;
const COLOURS = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export const withoutColours = (text) => String(text).replace(COLOURS, "");

export const newScreen = () => ({ lines: [""], row: 0, column: 0, characters: 0, gapAt: 0, cutLines: 0 });

export function write(screen, text) {
  for (const [token, argument, command] of text.matchAll(TOKENS)) {
    if (token === "\n") moveTo(screen, screen.row + 1, 0);
    else if (token === "\r") screen.column = 0;
    else if (token === "\b") screen.column = Math.max(screen.column - 1, 0);
    else if (command === "A")
      moveTo(screen, Math.max(screen.row - (parseInt(argument) || 1), screen.gapAt), screen.column);
    else if (command === "K") setLine(screen, argument === "2" ? "" : screen.lines[screen.row].slice(0, screen.column));
    else if (!token.startsWith("\x1b")) put(screen, token);
    if (screen.lines.length > MAX_LINES || screen.characters > MAX_CHARACTERS) cut(screen);
  }
}

export function textOf({ lines, gapAt, cutLines }) {
  const shown = lines.map((line) =>
    line.length > MAX_LINE ? `${line.slice(0, -1)} [the rest of this line was cut]` : line,
  );
  if (cutLines) shown.splice(gapAt, 0, `[${count(cutLines, "line")} were cut here]`);
  return shown.join("\n");
}

export function bounded(text) {
  const screen = newScreen();
  write(screen, String(text));
  return textOf(screen);
}

function moveTo(screen, row, column) {
  Object.assign(screen, { row: Math.min(row, screen.lines.length), column });
  screen.lines[screen.row] ??= "";
}

function put(screen, text) {
  const [line, column] = [screen.lines[screen.row], screen.column];
  setLine(
    screen,
    (line.slice(0, column).padEnd(column) + text + line.slice(column + text.length)).slice(0, MAX_LINE + 1),
  );
  screen.column = Math.min(column + text.length, MAX_LINE + 1);
}

function setLine(screen, line) {
  screen.characters += line.length - screen.lines[screen.row].length;
  screen.lines[screen.row] = line;
}

// A tenth goes at once, from just after the head, so that this is seldom needed.
function cut(screen) {
  const { lines } = screen;
  screen.gapAt = Math.min(screen.gapAt || HEAD_LINES, Math.floor(lines.length / 4));
  const gone = lines.splice(screen.gapAt, Math.ceil(lines.length / 10));
  screen.cutLines += gone.length;
  screen.characters -= gone.reduce((sum, line) => sum + line.length, 0);
  if (screen.row >= screen.gapAt) screen.row = Math.max(screen.row - gone.length, screen.gapAt);
}
