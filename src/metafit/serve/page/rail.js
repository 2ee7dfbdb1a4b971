// The catalogue, as a grid with a search. Each listing starts at the first garment, and the grid
// is made to match it, so that no change of the folder can leave a gap or a garment twice.

import { byId, element, offer, report, say } from "./elements.js";
import { call } from "./server.js";

const [PAGE, LONGEST_PAGE] = [60, 1000];
const [FILLING_MS, FOLLOWING_MS, TYPING_MS] = [1000, 5000, 200];
const tiles = () => [...byId("rail").querySelectorAll("[data-id]")];
let shopper, listing, again, shownQuery;
let wanted = PAGE;
let firstNew; // where the focus goes after "Show more"

/** `choices` has the shopper's `mode()`, their `picked()` id, `pick(id)` and `replaced(id)`. */
export function openRail(choices) {
  shopper = choices;
  byId("more").addEventListener("click", () => {
    firstNew = tiles().length;
    wanted = firstNew + PAGE;
    list();
  });
  byId("search").addEventListener("input", () => listIn(TYPING_MS));
  addEventListener("online", () => listIn(0));
  document.addEventListener("visibilitychange", () => listIn(0));
  list();
}

/** Bring the grid up to date. Unless it is asked for, a listing that fails changes nothing. */
export async function list({ isAsked = true } = {}) {
  clearTimeout(again);
  listing?.abort();
  const { signal } = (listing = new AbortController());
  const query = { search: byId("search").value, mode: shopper.mode() };
  const isNewQuery = JSON.stringify(query) !== shownQuery;
  if (isNewQuery) [wanted, firstNew] = [PAGE, undefined];
  try {
    const page = await firstGarments(query, signal);
    const isFilling = page.more && page.garments.length < wanted;
    shownQuery = JSON.stringify(query);
    arrange(page.garments, isFilling && !isNewQuery);
    if (firstNew !== undefined && tiles()[firstNew]) {
      tiles()[firstNew].focus({ preventScroll: true });
      tiles()[firstNew].scrollIntoView({ block: "nearest" });
    }
    if (!isFilling || tiles()[firstNew]) firstNew = undefined;
    offer(byId("more"), page.more && !isFilling);
    byId("search").hidden &&= !page.total;
    say(byId("count"), summary(page, query.search));
    report("catalog");
    listIn(isFilling ? FILLING_MS : FOLLOWING_MS);
  } catch (fault) {
    if (signal.aborted) return;
    if (isAsked || isNewQuery) report("catalog", fault, list);
    listIn(FOLLOWING_MS);
  }
}

export function markPicked() {
  for (const each of tiles()) each.ariaPressed = each.dataset.id === shopper.picked();
}

function listIn(milliseconds) {
  clearTimeout(again);
  again = setTimeout(() => document.hidden || list({ isAsked: false }), milliseconds);
}

async function firstGarments(query, signal) {
  const garments = [];
  for (;;) {
    const [limit, after] = [Math.min(wanted - garments.length, LONGEST_PAGE), garments.at(-1)?.id ?? ""];
    const { json: page } = await call(`garments?${new URLSearchParams({ ...query, limit, after })}`, { signal });
    garments.push(...page.garments);
    if (!page.more || page.garments.length < limit || garments.length === wanted) return { ...page, garments };
  }
}

/** Make the grid match, moving no tile that stays: that would take its focus. */
function arrange(garments, keepsOthers) {
  const ids = new Set(garments.map(({ id }) => id));
  const hadFocus = document.activeElement;
  const place = tiles().indexOf(hadFocus);
  if (!keepsOthers) for (const each of tiles()) if (!ids.has(each.dataset.id)) each.remove();
  const known = new Map(tiles().map((each) => [each.dataset.id, each]));
  let previous = byId("own");
  for (const { id, picture, version } of garments) {
    const button = known.get(id) ?? tile(id);
    if (!button.isConnected) previous.after(button);
    const [image, address] = [button.firstChild, `${picture}?v=${version}`];
    const isReplaced = known.has(id) && image.getAttribute("src") !== address;
    if (isReplaced || !known.has(id) || image.classList.contains("broken")) image.src = address;
    if (isReplaced) shopper.replaced(id);
    previous = button;
  }
  if (!hadFocus.isConnected) (tiles()[place] ?? tiles().at(-1) ?? byId("garment")).focus({ preventScroll: true });
  markPicked();
}

function tile(id) {
  const button = element("button", { type: "button", className: "tile" });
  const image = element("img", { loading: "lazy", alt: "" });
  image.addEventListener("error", () => image.classList.add("broken"));
  image.addEventListener("load", () => image.classList.remove("broken"));
  button.dataset.id = id;
  button.append(image, element("span", { textContent: id }));
  button.addEventListener("click", () => {
    shopper.pick(id);
    list({ isAsked: false });
  });
  return button;
}

function summary({ total, checking }, search) {
  if (checking) return `${tiles().length} shown. More are on their way.`;
  if (total) return `${tiles().length} of ${total}`;
  return search ? "Nothing has that name." : "Nothing is on offer just now, but you can use your own.";
}
