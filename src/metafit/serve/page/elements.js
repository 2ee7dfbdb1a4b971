export const byId = (id) => document.getElementById(id);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

const blobs = new WeakMap();

/** Show or hide a control. If it goes while it has the focus, its heir or its section gets that. */
export function offer(control, isOffered, heir = control.closest("section") ?? byId("mirror")) {
  if (!isOffered && control.contains(document.activeElement)) heir.focus({ preventScroll: true });
  control.hidden = !isOffered;
}

/** Set a text only if it differs, or a screen reader would read it out again. */
export function say(place, words = "") {
  if (place.textContent !== words) place.textContent = words;
}

/** Show a Blob, or with none, hide the picture. */
export function show(picture, blob) {
  if (blobs.get(picture) === blob) return;
  blobs.set(picture, blob);
  if (picture.src) URL.revokeObjectURL(picture.src);
  picture.hidden = !blob;
  if (blob) picture.src = URL.createObjectURL(blob);
  else picture.removeAttribute("src");
}

/** Show a fault at its place and bring a new one into view. With no fault, clear that place. */
export function report(place, fault, retry) {
  const box = byId(`${place}-fault`);
  const [words, button] = box.children;
  const isNew = fault && words.textContent !== fault.message;
  say(words, fault?.message);
  offer(button, fault?.mayPass);
  button.onclick = () => retry();
  if (isNew) box.scrollIntoView({ block: "nearest" });
}
