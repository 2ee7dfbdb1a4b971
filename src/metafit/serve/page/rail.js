// The catalogue, as a grid with a search.

import { byId, element, latest, report } from "./elements.js";
import { call } from "./server.js";

const PAGE = 60;
const nextListing = latest();
const tiles = () => [...byId("rail").querySelectorAll("[data-id]")];
let shopper, again, shown;

/** `choices` has the shopper's `mode()`, their `picked()` id, and `pick(id)`. */
export function openRail(choices) {
  shopper = choices;
  byId("more").addEventListener("click", () => list({ more: true }));
  byId("search").addEventListener("input", () => {
    clearTimeout(again);
    again = setTimeout(list, 200);
  });
  addEventListener("online", mendPictures);
}

export async function list({ more = false } = {}) {
  const signal = nextListing();
  const search = byId("search").value;
  const asked = JSON.stringify([search, shopper.mode()]);
  more &&= asked === shown;
  const after = more ? (tiles().at(-1)?.dataset.id ?? "") : "";
  clearTimeout(again);
  report("catalog");
  try {
    const query = new URLSearchParams({ limit: PAGE, after, search, mode: shopper.mode() });
    const { json: page } = await call(`garments?${query}`, { signal });
    if (signal.aborted) return;
    shown = asked;
    const known = new Map(tiles().map((each) => [each.dataset.id, each]));
    const added = page.garments.map((garment) => known.get(garment.id) ?? tile(garment));
    if (!more) tiles().forEach((each) => each.remove());
    byId("rail").append(...added);
    if (more) added[0]?.focus({ preventScroll: true });
    if (more) added[0]?.scrollIntoView({ block: "center" });
    const filling = page.more && tiles().length < PAGE;
    byId("more").hidden = !page.more || filling;
    byId("search").hidden &&= !page.total;
    byId("count").textContent = summary(page, search);
    if (filling) again = setTimeout(list, 1000);
    markPicked();
    mendPictures();
  } catch (fault) {
    if (!signal.aborted) report("catalog", fault, () => list({ more }));
  }
}

function summary({ total, checking }, search) {
  if (checking) return `${tiles().length} shown. More are on their way.`;
  return total ? `${tiles().length} of ${total}` : search ? "Nothing has that name." : "";
}

function tile({ id, picture }) {
  const button = element("button", { type: "button", className: "tile", title: id });
  const image = element("img", { loading: "lazy", src: picture, alt: "" });
  image.addEventListener("error", () => image.classList.add("broken"));
  image.addEventListener("load", () => image.classList.remove("broken"));
  button.dataset.id = id;
  button.append(image, element("span", { textContent: id }));
  button.addEventListener("click", () => shopper.pick(id));
  return button;
}

export function markPicked() {
  for (const each of tiles()) each.ariaPressed = each.dataset.id === shopper.picked();
}

export function withdraw(id) {
  tiles().find((each) => each.dataset.id === id)?.remove();
}

export function mendPictures() {
  for (const image of byId("rail").querySelectorAll("img.broken")) image.src = image.getAttribute("src");
}
