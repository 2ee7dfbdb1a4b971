// The line between before and after. The range input serves keyboards only, since under a finger
// it would jump to wherever a scroll begins.

import { byId } from "./elements.js";

const SLACK_PX = 12;
const [glass, range, flip] = ["glass", "compare", "flip"].map(byId);
let drag;

export function compare(percentBefore) {
  range.value = percentBefore;
  glass.style.setProperty("--before", `${range.value}%`);
  flip.textContent = percentBefore < 50 ? "Before" : "After";
  flip.ariaLabel = `Show ${flip.textContent.toLowerCase()}`;
}

function follow({ clientX, clientY, pointerType }) {
  if (!drag) return;
  const [across, down] = [Math.abs(clientX - drag.clientX), Math.abs(clientY - drag.clientY)];
  drag.isSideways ||= pointerType === "mouse" || across > Math.max(SLACK_PX, 2 * down);
  const { left, width } = glass.getBoundingClientRect();
  if (drag.isSideways) compare((100 * (clientX - left)) / width);
}

glass.addEventListener("pointerdown", (event) => {
  if (range.hidden || event.button || event.target.closest("button")) return;
  drag = { clientX: event.clientX, clientY: event.clientY, from: range.valueAsNumber };
  glass.setPointerCapture(event.pointerId);
  follow(event);
});
glass.addEventListener("pointermove", follow);
glass.addEventListener("pointerup", () => (drag = undefined));
glass.addEventListener("pointercancel", () => {
  if (drag) compare(drag.from); // The browser took the gesture for a scroll or a zoom.
  drag = undefined;
});
range.addEventListener("input", () => compare(range.valueAsNumber));
flip.addEventListener("click", () => compare(range.valueAsNumber < 50 ? 100 : 0));
