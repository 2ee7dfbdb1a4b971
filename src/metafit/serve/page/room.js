// The shopper's choices. Whatever changes one calls `render`, which alone decides what is on show.

import { compare } from "./divider.js";
import { byId, element, offer, report, say, show } from "./elements.js";
import { Live } from "./live.js";
import { Person, promiseRemoval } from "./person.js";
import { list, markPicked, openRail } from "./rail.js";
import { call } from "./server.js";
import { sendable } from "./shrinking.js";

const REOPENING_MS = 5000;
const jobs = new Map(); // the requests under way, by what they are for
let server; // what /healthz says
let person, before; // once the photo has passed: a Person, and the picture of them
let live; // while the camera is on
let garment; // a catalogue id, or a file
let own; // the shopper's own garment, once it has passed
let refused; // one that has not, but may in another mode
let result; // the picture in the mirror: its `blob` and `garmentId`, and whether it `hasStages`

const mode = () => document.querySelector("[name=mode]:checked").value;
const takesOutfits = () => server?.modes.length > 1;
const onShow = () => (live ? live.frame : result);

async function open() {
  try {
    const { json } = await call("healthz");
    if (server) return;
    server = json;
  } catch (fault) {
    if (!server) report("catalog", fault, open);
    return void setTimeout(() => server || open(), REOPENING_MS);
  }
  byId("live").hidden = !server.mirrors;
  byId("modes").hidden = !takesOutfits();
  byId("only-tops").hidden = takesOutfits();
  document.querySelector(`[name=mode][value=${server.mode}]`).checked = true;
  if (takesOutfits()) say(byId("invitation"), "Face the camera, alone, from head to foot.");
  openRail({ mode, pick, picked: () => garment, replaced: (id) => id === garment && tryOn() });
  render();
}

function render() {
  const [job, still] = [[...jobs.values()].at(-1), live ? undefined : result];
  show(byId("before"), live ? undefined : before);
  show(byId("after"), still?.blob);
  byId("video").hidden = !live?.hasCamera;
  byId("reflection").hidden = !live?.frame;
  byId("invitation").hidden = Boolean(job || live || person);
  byId("glass").ariaBusy = Boolean(job && !live);
  byId("live").ariaPressed = Boolean(live);
  say(byId("status"), job?.words ?? live?.hint);
  Object.assign(byId("progress"), { hidden: job?.share === undefined, value: job?.share ?? 0 });
  say(byId("caption"), caption());
  say(byId("privacy"), privacy());
  offer(byId("cancel"), job);
  offer(byId("save"), onShow());
  offer(byId("stop"), live, byId("live"));
  offer(byId("remove"), person && !live, byId("person"));
  for (const id of ["divider", "compare", "flip", "engineers"]) offer(byId(id), still);
}

/** Name the garment on show, or else the next step. */
function caption() {
  if (onShow()) return onShow().garmentId ?? "Your own garment";
  if (!person && !live) return server?.mirrors ? "First choose a photo, or go live." : "First choose a photo.";
  if (!garment) return takesOutfits() ? "Now pick something to try on." : "Now pick a top.";
  return garment instanceof File ? "Your own garment" : garment;
}

function privacy() {
  if (live) return "Live pictures go to the server, but are not kept.";
  return server && `Your photo is kept for at most ${Math.ceil(server.people_seconds / 60)} minutes.`;
}

/** Run `work` in place of the last job of this name, showing its progress, until it is cancelled. */
async function run(name, words, work, onFault) {
  cancel(name);
  const job = { words, controller: new AbortController() };
  const { signal } = job.controller;
  const onProgress = ({ isSending, share }) => {
    Object.assign(job, { share, words: isSending && share !== undefined ? "Sending…" : words });
    render();
  };
  jobs.set(name, job);
  render();
  byId("mirror").scrollIntoView({ block: "nearest" });
  try {
    await work({ signal, onProgress });
  } catch (fault) {
    if (!signal.aborted) onFault(fault);
  }
  if (!signal.aborted) jobs.delete(name);
  render();
}

function cancel(...names) {
  for (const name of names) {
    jobs.get(name)?.controller.abort();
    jobs.delete(name);
  }
}

/** The photo in the mirror stays until the new one has passed. */
function choosePerson(file) {
  report("person");
  run("person", "Looking at your photo…", async (options) => {
    const someone = new Person((file = await sendable(file, server)));
    const picture = await someone.introduce(options);
    stopCamera();
    removePerson();
    [person, before] = [someone, picture];
    tryOn();
  }, (fault) => report("person", fault, () => choosePerson(file)));
}

function removePerson() {
  clearResult();
  person?.withdraw();
  person = before = undefined;
  promiseRemoval();
}

/** The garment in the mirror stays until the new one has passed. */
function chooseGarment(file) {
  report("garment");
  run("garment", "Looking at the garment…", async (options) => {
    file = await sendable(file, server);
    const { blob } = await call("preview", { ...options, fields: { garment: file, mode: mode() } });
    show(byId("own").firstChild, blob);
    byId("own").hidden = false;
    pick((own = file));
  }, (fault) => {
    refused = fault.code === "not_in_photo" ? file : undefined;
    report("garment", fault, () => chooseGarment(file));
  });
}

function pick(chosen) {
  cancel("garment");
  report("garment");
  refused = undefined;
  mark(chosen);
  tryOn();
}

function mark(chosen) {
  garment = chosen;
  byId("own").ariaPressed = chosen instanceof File;
  markPicked();
}

function clearResult() {
  cancel("result");
  result = undefined;
  byId("stages").replaceChildren();
  report("result");
  report("stages");
}

function tryOn() {
  clearResult();
  if (garment && live) live.wear(garment);
  else if (garment && person) {
    run("result", "Working…", fetchResult, (fault) => {
      report(fault.photo === "person" || fault.photo === "garment" ? fault.photo : "result", fault, tryOn);
      if (fault.photo === "garment") list({ isAsked: false });
    });
  }
  render();
}

/** With the engineers' fold-out open, the picture, its stages and its time come from one run. */
async function fetchResult(options) {
  const [start, hasStages] = [performance.now(), byId("engineers").open];
  const garmentId = garment instanceof File ? undefined : garment;
  const fields = { ...(garmentId ? { garment_id: garmentId } : { garment }), mode: mode(), format: "jpeg" };
  const { blob, json, header } = await person.dress(hasStages ? "trace" : "tryon", fields, options);
  const network = Number(header("Server-Timing")?.match(/network;dur=([\d.]+)/)?.[1]);
  say(byId("timing"), `${header("Metafit-Model")}: ${network.toFixed(0)} ms in the network, ${(performance.now() - start).toFixed(0)} ms in all`);
  byId("stages").replaceChildren(...Object.entries(json?.stages ?? {}).map(figure));
  if (!result) compare(0);
  result = { blob: hasStages ? blobOf(json.picture) : blob, garmentId, hasStages };
}

function showStages() {
  if (!result || result.hasStages || !byId("engineers").open) return;
  report("stages");
  run("result", "Working…", fetchResult, (fault) => report("stages", fault, showStages));
}

function figure([key, src]) {
  const [whole, name] = [element("figure"), key.replaceAll("_", " ")];
  whole.append(element("img", { src, alt: name }), element("figcaption", { textContent: name }));
  return whole;
}

function blobOf(dataUrl) {
  return new Blob([Uint8Array.from(atob(dataUrl.split(",")[1]), (byte) => byte.charCodeAt(0))], { type: "image/jpeg" });
}

function goLive() {
  cancel("person");
  report("person");
  live = new Live({
    changed: render,
    refused(fault, worn) {
      const wanted = garment;
      mark(worn);
      report("garment", fault, () => pick(wanted));
      list({ isAsked: false });
      render();
    },
    failed(fault) {
      leaveLive();
      report("person", fault, goLive);
    },
  });
  tryOn();
  byId("mirror").scrollIntoView({ block: "nearest" });
}

function stopCamera() {
  live?.stop();
  live = undefined;
}

function leaveLive() {
  if (!live) return;
  stopCamera();
  tryOn();
}

function save({ currentTarget: link }) {
  const { blob, garmentId } = onShow();
  const time = new Date().toTimeString().slice(0, 8).replaceAll(":", "");
  URL.revokeObjectURL(link.href);
  Object.assign(link, { href: URL.createObjectURL(blob), download: `tryon-${garmentId ?? "own"}-${time}.jpg` });
}

for (const [id, choose] of Object.entries({ person: choosePerson, camera: choosePerson, garment: chooseGarment })) {
  byId(id).addEventListener("change", ({ target }) => {
    if (target.files[0]) choose(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  });
}
// Left to the browser, a dropped photo would replace the page.
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (file) (event.target.closest("#garment-drop") ? chooseGarment : choosePerson)(file);
});
// A picture that is dragged within the page is no choice of the shopper's.
addEventListener("dragstart", (event) => event.preventDefault());
document.addEventListener("visibilitychange", () => document.hidden && leaveLive());
addEventListener("pagehide", () => {
  stopCamera();
  cancel(...jobs.keys());
  person?.withdraw();
});
addEventListener("pageshow", () => (result ? render() : tryOn())); // as when Back restores the page
byId("remove").addEventListener("click", () => {
  cancel("person");
  report("person");
  removePerson();
  render();
});
byId("cancel").addEventListener("click", () => {
  if (jobs.has("person")) promiseRemoval();
  cancel(...jobs.keys());
  if (!result && !live && person) mark(undefined);
  render();
});
byId("live").addEventListener("click", () => (live ? leaveLive() : goLive()));
byId("stop").addEventListener("click", leaveLive);
byId("save").addEventListener("click", save);
byId("own").addEventListener("click", () => pick(own));
byId("engineers").addEventListener("toggle", showStages);
byId("modes").addEventListener("change", () => {
  list();
  report("person");
  if (refused) chooseGarment(refused);
  else report("garment");
  tryOn();
});
open();
