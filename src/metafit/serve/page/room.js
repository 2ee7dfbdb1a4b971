// The shopper's choices, and the mirror that shows them.

import { byId, element, latest, report, show } from "./elements.js";
import { list, markPicked, mendPictures, openRail, withdraw } from "./rail.js";
import { call, Fault } from "./server.js";

const [nextPerson, nextGarment, nextPicture] = [latest(), latest(), latest()];
let server; // what /healthz says
let person; // its file, and its id once the server has it
let garment; // a catalogue id, or a file
let own; // the shopper's own garment, once it has passed
let refused; // one that has not, but may in another mode
let worn; // the fields that made the picture in the mirror

const mode = () => document.querySelector("[name=mode]:checked")?.value ?? "upper";

async function open() {
  report("catalog");
  try {
    ({ json: server } = await call("healthz"));
  } catch (fault) {
    return report("catalog", fault, open);
  }
  const outfits = server.modes.length > 1;
  byId("modes").hidden = !outfits;
  document.querySelector(`[name=mode][value=${server.mode}]`).checked = true;
  if (outfits) byId("person-hint").textContent = "Alone and facing the camera, from head to foot.";
  byId("privacy").textContent = `The server holds it in memory only, for at most ${Math.ceil(server.people_seconds / 60)} minutes.`;
  await list();
}

/** A copy in memory, so that it no longer matters what becomes of the file on disk. */
async function copyOf(file) {
  if (file.size > server?.max_upload_bytes - 1000) throw new Fault("upload_too_large");
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Fault("file_gone")));
  return new File([bytes], "photo");
}

async function upload(someone, signal) {
  someone.id = (await call("people", { fields: { person: someone.file }, signal })).json.id;
}

async function choosePerson(file) {
  removePerson();
  const signal = nextPerson();
  const someone = { pending: true };
  person = someone;
  working();
  try {
    file = someone.file = await copyOf(file);
    await upload(someone, signal);
    const { blob } = await call(`people/${someone.id}`, { signal }).catch((fault) => {
      if (fault.code === "no_such_person") return { blob: file }; // another server of several
      throw fault;
    });
    if (signal.aborted) return forget(someone);
    someone.pending = false;
    show(byId("before"), blob);
    byId("remove").hidden = false;
    tryOn();
  } catch (fault) {
    if (signal.aborted) return forget(someone);
    removePerson();
    report("person", fault, () => choosePerson(file));
  }
}

function removePerson() {
  forget(person);
  person = undefined;
  clearPicture();
  report("person");
  show(byId("before"));
  byId("remove").hidden = true;
}

function forget(someone) {
  if (someone?.id) fetch(`people/${someone.id}`, { method: "DELETE", keepalive: true }).catch(() => {});
}

async function chooseGarment(file) {
  pick(undefined);
  const signal = nextGarment();
  byId("own").hidden = true;
  working("Looking at the garment…");
  try {
    file = await copyOf(file);
    const { blob } = await call("preview", { fields: { garment: file, mode: mode() }, signal });
    if (signal.aborted) return;
    show(byId("own").querySelector("img"), blob);
    byId("own").hidden = false;
    pick((own = file));
  } catch (fault) {
    if (signal.aborted) return;
    working();
    refused = file;
    report("garment", fault, () => chooseGarment(file));
  }
}

function pick(chosen) {
  nextGarment();
  [garment, refused] = [chosen, undefined];
  byId("own").ariaPressed = chosen instanceof File;
  markPicked();
  report("garment");
  tryOn();
}

/** If the server has let the photo go, or another of several answers, it is sent again. */
async function dress(route, fields, signal) {
  const someone = person;
  const send = (who) => call(route, { fields: { ...fields, ...who }, signal });
  const ifLapsed = (again) => (fault) => {
    if (fault.code !== "no_such_person" || person !== someone) throw fault;
    return again();
  };
  return send({ person_id: someone.id })
    .catch(ifLapsed(() => upload(someone, signal).then(() => send({ person_id: someone.id }))))
    .catch(ifLapsed(() => send({ person: someone.file })));
}

async function tryOn() {
  const signal = clearPicture();
  if (!person || person.pending || !garment) return;
  report("person");
  working("Working…");
  const start = performance.now();
  const fields = { [garment instanceof File ? "garment" : "garment_id"]: garment, mode: mode(), format: "jpeg" };
  try {
    const { blob, headers } = await dress("tryon", fields, signal);
    if (signal.aborted) return;
    const network = Number(headers.get("Server-Timing")?.match(/network;dur=([\d.]+)/)?.[1]);
    byId("timing").textContent = `${headers.get("Metafit-Model")}: ${network.toFixed(0)} ms in the network, ${(performance.now() - start).toFixed(0)} ms in all`;
    showPicture(blob, fields);
    mendPictures();
  } catch (fault) {
    if (signal.aborted) return;
    if (["no_such_garment", "garment_unusable"].includes(fault.code)) withdraw(garment);
    report(fault.photo ?? "result", fault, tryOn);
  }
  working();
}

function clearPicture() {
  worn = undefined;
  show(byId("after"));
  for (const id of ["divider", "compare", "flip", "save", "engineers"]) byId(id).hidden = true;
  byId("stages").replaceChildren();
  report("result");
  working();
  return nextPicture();
}

function showPicture(blob, fields) {
  worn = fields;
  show(byId("after"), blob);
  const time = new Date().toTimeString().slice(0, 8).replaceAll(":", "");
  Object.assign(byId("save"), { href: byId("after").src, download: `tryon-${fields.garment_id ?? "own"}-${time}.jpg` });
  for (const id of ["divider", "compare", "flip", "save", "engineers"]) byId(id).hidden = false;
  compare(0);
  showStages();
}

function working(words = person?.pending ? "Looking at your photo…" : "") {
  byId("status").textContent = words;
  byId("glass").ariaBusy = Boolean(words);
  if (words) byId("mirror").scrollIntoView({ block: "nearest" });
}

function compare(percentBefore) {
  byId("compare").value = percentBefore;
  byId("glass").style.setProperty("--before", `${percentBefore}%`);
  byId("flip").textContent = percentBefore < 50 ? "Show before" : "Show after";
}

async function showStages() {
  const fields = worn;
  if (!fields || !byId("engineers").open) return;
  const { json } = await dress("trace", fields).catch(() => ({}));
  if (worn !== fields) return;
  const figures = Object.entries(json?.stages ?? {}).map(([key, src]) => {
    const [figure, name] = [element("figure"), key.replaceAll("_", " ")];
    figure.append(element("img", { src, alt: name }), element("figcaption", { textContent: name }));
    return figure;
  });
  byId("stages").replaceChildren(...figures);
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
addEventListener("pagehide", () => forget(person));
byId("remove").addEventListener("click", removePerson);
byId("own").addEventListener("click", () => pick(own));
byId("compare").addEventListener("input", ({ target }) => compare(target.valueAsNumber));
byId("flip").addEventListener("click", () => compare(byId("compare").valueAsNumber < 50 ? 100 : 0));
byId("engineers").addEventListener("toggle", showStages);
byId("modes").addEventListener("change", () => {
  list();
  if (refused) chooseGarment(refused);
  else pick(garment);
});
openRail({ mode, pick, picked: () => garment });
open();
