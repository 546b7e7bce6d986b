"use strict";
// The reader's place, which outlasts a reload and a visit to another page. It is kept in the tab's own storage.

const PLACE_KEY = `pawl report ${location.pathname}`;

function storedPlace() {
  const isReturn = ["reload", "back_forward"].includes(performance.getEntriesByType("navigation")[0]?.type);
  try {
    return (isReturn && JSON.parse(sessionStorage.getItem(PLACE_KEY))) || {};
  } catch {
    return {}; // the browser denies this page storage
  }
}

/** Returns whether there was room for it. */
function storePlace(place) {
  try {
    sessionStorage.setItem(PLACE_KEY, JSON.stringify(place));
    return true;
  } catch {
    return false;
  }
}

/** By the section that is in view, since those above it may grow. */
function scrollPlace() {
  const section = [...document.querySelectorAll("section")].find((one) => one.getBoundingClientRect().bottom > 60);
  return scrollY > 0 && section ? { id: section.id, top: section.getBoundingClientRect().top, y: scrollY } : { y: 0 };
}

function restoreScroll({ id, top, y }) {
  const section = id && document.getElementById(id);
  scrollTo(0, section ? scrollY + section.getBoundingClientRect().top - top : y);
}

/** Each fold, with a name that it keeps from one edition to the next. */
function namedFolds() {
  const seen = new Map();
  return [...document.querySelectorAll("details")].map((fold) => {
    const name = `${fold.closest("section").id} ${fold.firstElementChild.textContent}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${name} ${seen.get(name)}`, fold];
  });
}

const foldsPlace = () => Object.fromEntries(namedFolds().map(([name, fold]) => [name, fold.open]));

function restoreFolds(open) {
  for (const [name, fold] of namedFolds()) fold.open = open[name] ?? fold.open;
}

function focusPlace() {
  const focused = document.activeElement;
  if (focused.matches(".groups button")) return ".groups [aria-pressed=true]";
  return focused.matches(".controls [name]") ? `#${focused.closest("section").id} [name=${focused.name}]` : null;
}

function restoreFocus(selector) {
  const focused = selector && document.querySelector(selector);
  focused?.focus({ preventScroll: true });
  if (focused?.type === "search") focused.setSelectionRange(focused.value.length, focused.value.length);
}
