const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

const chosen = { person: null, garment: null }; // a File; for the garment, also a catalogue id
let pending = null;

function show(frame, url, caption) {
  const picture = frame.querySelector("img");
  if (picture.src.startsWith("blob:")) URL.revokeObjectURL(picture.src);
  picture.hidden = true;
  picture.onload = () => (picture.hidden = false);
  picture.src = url;
  // Shown in place of a format that the server reads but this browser doesn't, such as HEIC.
  if (caption) frame.querySelector("span").textContent = caption;
}

function choose(role, value, url, caption) {
  chosen[role] = value;
  show(byId(`${role}-drop`), url, caption);
  if (chosen.person && chosen.garment) tryOn();
}

function chooseFile(role, file) {
  if (!file) return;
  if (role === "garment") document.querySelectorAll("#garments input").forEach((r) => (r.checked = false));
  choose(role, file, URL.createObjectURL(file), file.name);
}

async function tryOn() {
  pending?.abort();
  const request = (pending = new AbortController());
  const form = new FormData();
  form.set("person", chosen.person);
  form.set(chosen.garment instanceof File ? "garment" : "garment_id", chosen.garment);
  byId("result").ariaBusy = "true";
  byId("status").textContent = "Working…";
  byId("error").textContent = "";
  const start = performance.now();
  try {
    const response = await fetch("trace", { method: "POST", body: form, signal: request.signal });
    const answer = await response.json().catch(() => ({ detail: `status ${response.status}` }));
    if (request.signal.aborted) return;
    if (!response.ok) throw new Error(answer.detail);
    showAnswer(answer, performance.now() - start);
  } catch (error) {
    if (request.signal.aborted) return;
    showFailure(error instanceof TypeError ? "the server did not answer" : error.message);
  }
  byId("result").ariaBusy = "false";
}

function showAnswer({ picture, stages, network_ms }, total_ms) {
  show(byId("result"), picture);
  byId("save").href = picture;
  byId("status").textContent = `${network_ms.toFixed(0)} ms in the network, ${total_ms.toFixed(0)} ms in all`;
  const figures = Object.entries(stages).map(([key, src]) => {
    const figure = element("figure");
    const name = key.replaceAll(/[-_]/g, " ");
    figure.append(element("img", { src, alt: name }), element("figcaption", { textContent: name }));
    return figure;
  });
  byId("stage-pictures").replaceChildren(...figures);
  byId("save").hidden = byId("stages").hidden = false;
}

function showFailure(reason) {
  byId("result").querySelector("img").hidden = byId("save").hidden = byId("stages").hidden = true;
  byId("status").textContent = "";
  byId("error").textContent = `That did not work: ${reason}`;
}

async function listGarments() {
  const list = byId("garments");
  const { total, garments } = await (await fetch(`garments?offset=${list.children.length}&limit=60`)).json();
  for (const { id, picture } of garments) {
    const radio = element("input", { type: "radio", name: "listed" });
    radio.addEventListener("change", () => choose("garment", id, picture, id));
    const label = element("label", { title: id });
    label.append(radio, element("img", { loading: "lazy", src: picture, alt: id }));
    list.append(label);
  }
  byId("catalog").hidden = total === 0;
  byId("more").hidden = list.children.length >= total;
}

for (const role of Object.keys(chosen)) {
  const [input, drop] = [byId(role), byId(`${role}-drop`)];
  input.addEventListener("change", () => {
    chooseFile(role, input.files[0]);
    input.value = ""; // so that the same file can be chosen again
  });
  drop.addEventListener("dragover", () => drop.classList.add("over"));
  drop.addEventListener("dragleave", () => drop.classList.remove("over"));
  drop.addEventListener("drop", (event) => {
    drop.classList.remove("over");
    chooseFile(role, event.dataTransfer.files[0]);
  });
}
// Left to the browser, a dropped photo would replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
byId("more").addEventListener("click", listGarments);
listGarments();
