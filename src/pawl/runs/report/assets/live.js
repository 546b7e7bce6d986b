"use strict";
// Following a run that has not ended: the page reloads when its file has changed, and the reader is not busy with it.

const CHECK_MS = 3000;
const OVERDUE_CHECK_MS = 30000;
const PAUSE_MS = 2000;

/** Returns a function that says whether a reload would now get in the reader's way. */
function watchReader() {
  let lastInput = -Infinity;
  let isPressing = false;
  for (const type of ["keydown", "wheel", "touchmove", "pointerdown", "pointerup", "pointercancel", "pointermove"]) {
    const note = (event) => {
      if (type.startsWith("pointer")) isPressing = event.buttons > 0;
      if (type !== "pointermove") lastInput = performance.now();
    };
    addEventListener(type, note, { capture: true, passive: true });
  }
  const hasOpenMenu = () => CSS.supports("selector(:open)") && document.querySelector("select:open");
  const isSelecting = () => getSelection().type === "Range" && !document.activeElement.matches("input");
  return () => document.hidden || isPressing || performance.now() - lastInput < PAUSE_MS || hasOpenMenu() || isSelecting();
}

function followRun({ overdueAt }, reload) {
  const isBusy = watchReader();
  let frame = null;

  function check() {
    frame?.remove();
    frame = element("iframe", { hidden: true, src: `?edition=${Date.now()}` });
    document.body.append(frame);
    const isOverdue = Date.now() > 1000 * overdueAt;
    document.getElementById("overdue").hidden = !isOverdue;
    Object.assign(document.getElementById("state"), {
      textContent: isOverdue ? "no updates" : "live",
      className: `badge ${isOverdue ? "inconclusive" : "promoted"}`,
    });
    setTimeout(check, isOverdue ? OVERDUE_CHECK_MS : CHECK_MS);
  }

  addEventListener("message", ({ source, data }) => {
    if (source === frame?.contentWindow && data.edition !== EDITION && !isBusy()) reload();
  });
  check();
}
