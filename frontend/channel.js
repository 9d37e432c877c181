// A WebSocket to one kernel, which dials again until it is closed. The gateway keeps what it misses meanwhile.

import * as api from "./api.js";

const PROTOCOL = "v1.kernel.websocket.jupyter.org";
const METADATA = { "warmcell.data": true }; // so that a chart comes with words for a screen reader
const TAKEN_OVER = "this session has connected again";
const FIRST_DELAY_MS = 200;
const LONGEST_DELAY_MS = 3000;

export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

// A count, that many offsets, and then the channel, the header, the parent, the metadata and the content.
function encode(channel, header, content) {
  const texts = [channel, ...[header, {}, METADATA, content].map((part) => JSON.stringify(part))];
  const parts = texts.map((text) => new TextEncoder().encode(text));
  const offsets = [8 * (parts.length + 2)];
  for (const part of parts) offsets.push(offsets.at(-1) + part.length);
  return new Blob([BigUint64Array.from([offsets.length, ...offsets], BigInt), ...parts]);
}

function decode(buffer) {
  const offsets = Array.from(new BigUint64Array(buffer, 8, 6), Number);
  const part = (place) => JSON.parse(new TextDecoder().decode(buffer.slice(offsets[place], offsets[place + 1])));
  const { msg_id: id, msg_type: type } = part(1);
  return { id, type, parent: String(part(2).msg_id), content: part(4), size: buffer.byteLength };
}

export class Channel {
  #socket = null;
  #timer = null;
  #delay = FIRST_DELAY_MS;

  // `client` has `kernel`, `session` and `lastMessage`, and hears `onOpen`, `onMessage` and `onTakenOver`.
  constructor(client) {
    this.client = client;
    this.#dial();
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  send(channel, type, content, id = randomId()) {
    const header = { msg_id: id, msg_type: type, session: this.client.session, username: "", version: "5.3" };
    this.#socket.send(encode(channel, { ...header, date: new Date().toISOString() }, content));
  }

  close() {
    clearTimeout(this.#timer);
    this.#socket.onclose = this.#socket.onmessage = this.#socket.onopen = null;
    this.#socket.close();
  }

  #dial() {
    const { kernel, session, lastMessage } = this.client;
    const url = api.address(["kernels", kernel, "channels", { session_id: session, after: lastMessage }]);
    const secret = encodeURIComponent(api.token.get()).replaceAll("(", "%28").replaceAll(")", "%29");
    this.#socket = new WebSocket(url.href.replace("http", "ws"), [
      PROTOCOL,
      `v1.token.websocket.jupyter.org.${secret}`,
    ]);
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onmessage = ({ data }) => this.client.onMessage(decode(data));
    this.#socket.onopen = () => {
      this.#delay = FIRST_DELAY_MS;
      this.client.onOpen();
    };
    this.#socket.onclose = ({ reason }) => {
      if (reason === TAKEN_OVER) return this.client.onTakenOver();
      this.#timer = setTimeout(() => this.#dial(), this.#delay);
      this.#delay = Math.min(2 * this.#delay, LONGEST_DELAY_MS);
    };
  }
}
