"use strict";
// Searching transcripts. A text is a string, or a message whose `own` says which part is not common to all prompts.

const isWordy = (character) => /[\p{L}\p{N}]/u.test(character ?? "");

/** How many characters all the texts share, going by `at`, without a part of a word. */
function sharedLength(texts, at) {
  const most = Math.min(...texts.map((text) => text.length));
  let length = 0;
  while (length < most && texts.every((text) => at(text, length) === at(texts[0], length))) length++;
  const cutsAWord = () => texts.some((text) => isWordy(at(text, length))) && /[a-z0-9]/i.test(at(texts[0], length - 1));
  while (length > 0 && cutsAWord()) length--;
  return length;
}

/** Sets `own` on the messages of an opening or an ending that all of these prompts have, such as a list of labels. */
function setOwnParts(openings) {
  if (openings.length < 2) return;
  const column = (index) => openings.map((opening) => opening.at(index));
  const shortest = Math.min(...openings.map((opening) => opening.length));
  const isCommon = (messages) => messages.every(({ text }) => text === messages[0].text);
  let first = 0;
  for (; first < shortest && isCommon(column(first)); first++) {
    for (const message of column(first)) message.own = [0, 0];
  }
  if (first === shortest) return;
  const textsOf = (index) => column(index).map(({ text }) => text);
  const start = sharedLength(textsOf(first), (text, place) => text[place]);
  const end = sharedLength(textsOf(-1), (text, place) => text[text.length - 1 - place]);
  for (const opening of openings) {
    opening[first].own = [start, opening[first].text.length];
    const last = opening.at(-1);
    last.own = [last.own?.[0] ?? 0, last.text.length - end];
  }
}

/** Null if there is nothing to look for. */
function searchPattern(query) {
  return query.trim() ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu") : null;
}

/** Where each match starts and ends. One that lies wholly in what all prompts share is none. */
function matchesIn(source, pattern) {
  if (!pattern || !source) return [];
  const { text, own: [from, to] = [0, Infinity] } = typeof source === "string" ? { text: source } : source;
  const found = [...text.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]);
  return found.filter(([start, end]) => end > from && start < to);
}

const countMatches = (sources, pattern) => sources.reduce((sum, source) => sum + matchesIn(source, pattern).length, 0);

/** The text as strings and <mark> elements. */
function marked(source, pattern) {
  const text = source.text ?? source;
  const parts = [];
  let done = 0;
  for (const [start, end] of matchesIn(source, pattern)) {
    parts.push(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...parts, text.slice(done)];
}

/** Opens the folds that hold a match, and scrolls each box to its first one. */
function revealMatches(container) {
  for (const fold of container.querySelectorAll("details:has(mark)")) fold.open = true;
  for (const box of container.querySelectorAll(":is(pre, dd):has(mark)")) {
    const below = box.querySelector("mark").getBoundingClientRect().top - box.getBoundingClientRect().top;
    box.scrollTop += below - box.clientHeight / 3;
  }
}

/** The line under the filters. `sourcesOf` gives the texts of an item. */
function searchTally(found, items, noun, sourcesOf, pattern) {
  const among = `${whole(found.length)} of ${whole(items.length)} ${noun}`;
  if (!pattern) return found.length < items.length ? `${among}.` : "";
  const matches = found.reduce((sum, item) => sum + countMatches(sourcesOf(item), pattern), 0);
  const isShared = (message) => matchesIn(message.text, pattern).length > matchesIn(message, pattern).length;
  const skipped = items[0].opening.some(isShared) ? " The text that all prompts share is not searched." : "";
  return `${whole(matches)} ${matches === 1 ? "match" : "matches"} in ${among}.${skipped}`;
}
