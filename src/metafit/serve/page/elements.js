export const byId = (id) => document.getElementById(id);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Show a Blob, or with none, hide the picture. */
export function show(picture, blob) {
  if (picture.src) URL.revokeObjectURL(picture.src);
  picture.hidden = !blob;
  if (blob) picture.src = URL.createObjectURL(blob);
  else picture.removeAttribute("src");
}

/** Say it at its place and bring it into view; with no fault, clear that place. */
export function report(place, fault, retry) {
  const box = byId(`${place}-fault`);
  box.querySelector("p").textContent = fault?.message ?? "";
  Object.assign(box.querySelector("button"), { hidden: !fault?.mayPass, onclick: () => retry() });
  if (fault) box.scrollIntoView({ block: "nearest" });
}

/** Each call of what this gives calls off the one before it. */
export function latest() {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return current.signal;
  };
}
