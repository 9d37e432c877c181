// Signing in and out. A page only ever has one caller: for the next, it is loaded again.

import * as api from "./api.js";
import { Desk } from "./desk.js";
import { $, showProblem } from "./dom.js";
import { Storage } from "./storage.js";

const IDENTITY = `identity ${location.pathname}`; // whose cells this tab has left in the browser
const REASON = `reason ${location.pathname}`;
const REFUSED = "That token is wrong, or no longer valid.";
const RETRY_MS = 1000;

let desk = null;

const page = {
  showOnly(id) {
    for (const view of $("main").children) view.hidden = view.id !== id;
    $("#sign-out").hidden = id === "sign-in" || id === "loading";
  },

  // Returns whether that is a change.
  showOutage(error) {
    const banner = $("#offline");
    const words = error ? `${error.status ? error.message : "The gateway is not answering"}. Trying again…` : "";
    const isChange = banner.textContent !== words;
    if (isChange) Object.assign(banner, { textContent: words, hidden: !error });
    return isChange;
  },

  // The cells stay, since a gateway's own token changes when it is restarted.
  onRefused() {
    api.token.clear();
    sessionStorage.setItem(REASON, REFUSED);
    location.reload();
  },
};

function askForToken(why) {
  $("#refused").textContent = why;
  page.showOnly("sign-in");
  $("#token").focus();
}

function leave() {
  api.token.clear();
  sessionStorage.removeItem(IDENTITY);
  history.replaceState(null, "", location.pathname);
  location.reload();
}

async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) return askForToken("A token has only printable ASCII in it, and no spaces.");
  api.token.set(token);
  let caller, kernels;
  try {
    [caller, kernels] = await Promise.all([api.get("caller"), api.get("kernels")]);
  } catch (error) {
    page.showOutage(error.isPassing ? error : null);
    if (error.isPassing) return void setTimeout(() => api.token.get() === token && signIn(token), RETRY_MS);
    api.token.clear();
    return askForToken(error.status === 401 ? REFUSED : error.message);
  }
  if (desk) return;
  const identity = caller.kernel ? `${caller.owner} ${caller.kernel}` : caller.owner;
  const before = sessionStorage.getItem(IDENTITY);
  if (before !== null && before !== identity) {
    history.replaceState(null, "", location.pathname);
    await Storage.erase(before);
  }
  sessionStorage.setItem(IDENTITY, identity);
  const storage = await Storage.open(identity);
  storage.onErased = () => Storage.erase(identity).then(leave); // so this caller's other tabs sign out too
  $("#sign-out").onclick = () => Storage.erase(identity);
  $("#caller").textContent = caller.owner;
  desk = new Desk(caller, storage, page);
  await desk.start(kernels);
}

// The link that `warmcell serve` prints has the token after the #, which no server or proxy sees.
function takeTokenFromAddress(instead = location.pathname) {
  if (!location.hash.startsWith("#token=")) return false;
  api.token.set(location.hash.slice("#token=".length));
  history.replaceState(null, "", instead);
  return true;
}

onhashchange = ({ oldURL }) => (takeTokenFromAddress(oldURL) ? location.reload() : desk?.followAddress());
$("#problem button").onclick = () => showProblem(null);
$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn($("#token").value.trim()).catch(showProblem);
  $("#token").value = "";
};

takeTokenFromAddress();
if (api.token.get()) signIn(api.token.get()).catch(showProblem);
else askForToken(sessionStorage.getItem(REASON) ?? "");
sessionStorage.removeItem(REASON);
