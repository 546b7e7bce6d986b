"use strict";
// The parts that the page is made of. Strings become text nodes here, and nothing is ever parsed as HTML.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === ""));
  return node;
}

const div = (className, ...children) => element("div", { className }, ...children);
const span = (className, ...children) => element("span", { className }, ...children);
const paragraph = (className, ...children) => element("p", { className }, ...children);

const figure = (value) => (value === null ? "unscored" : value.toFixed(3));
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(3);
const whole = (value) => value.toLocaleString("en");
const tone = (value) => (value > 0 ? "better" : value < 0 ? "worse" : "");
const distinct = (values) => [...new Set(values)];
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);

/** A menu of [value, label] pairs. */
function menu(name, choices) {
  return element("select", { name }, choices.map(([value, label]) => new Option(label, value)));
}

function typeMenu(items) {
  const types = distinct(items.map((item) => item.type)).filter(Boolean).sort();
  return menu("type", [["", "All"], ...types.map((type) => [type, type])]);
}

/** A row of labelled inputs, set to `values`. A menu with nothing to choose between is left out. */
function controls(inputs, onChange, values = {}) {
  for (const input of Object.values(inputs)) {
    const value = values[input.name];
    if (!value) continue;
    const isMissing = input.options && ![...input.options].some((option) => option.value === value);
    if (isMissing) input.add(new Option(value, value));
    input.value = value;
  }
  const useful = Object.entries(inputs).filter(([, input]) => input.options?.length !== 1);
  const labels = useful.map(([label, input]) => element("label", {}, label, input));
  return element("form", { className: "controls", autocomplete: "off", oninput: onChange, onsubmit: () => false }, labels);
}

const valuesOf = (inputs) => Object.fromEntries(Object.values(inputs).map((input) => [input.name, input.value]));

/** Makes a list's links and buttons one stop for Tab, with the arrow keys, Home and End to move between them. */
function oneTabStop(list, onMove = () => {}) {
  const items = () => [...list.querySelectorAll("a, button")];
  setTabStop(list, items()[0]);
  list.addEventListener("focusin", ({ target }) => items().includes(target) && setTabStop(list, target));
  list.addEventListener("keydown", (event) => {
    const all = items();
    const at = all.indexOf(event.target);
    const to = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: all.length - 1 };
    if (!(event.key in to) || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    const next = all[to[event.key]];
    next?.focus();
    if (next) onMove(next);
  });
}

function setTabStop(list, stop) {
  for (const item of list.querySelectorAll("a, button")) item.tabIndex = item === stop ? 0 : -1;
}

/** `pattern` is the search whose matches are marked, here and below. */
function messageBlock(message, pattern, label = message.role, className = "") {
  const text = element("pre", { className: message.text ? "" : "muted" }, message.text ? marked(message, pattern) : "(empty)");
  return div(`message ${className}`, label && div("role", label), text);
}

function folded(summary, ...content) {
  return element("details", { className: "message" }, element("summary", { className: "role" }, summary), ...content);
}

/** The system message and the examples in a prompt are much the same on every row, so only its last message is open. */
function openingBlocks(messages, pattern) {
  const blocks = messages.map((message) => messageBlock(message, pattern));
  const earlier = blocks.slice(0, -1);
  if (!earlier.length) return blocks;
  const summary = earlier.length > 1 ? `${earlier.length} earlier messages` : `${messages[0].role}: ${messages[0].text}`;
  return [folded(summary.slice(0, 200), ...earlier), blocks.at(-1)];
}

function entries(pairs, pattern) {
  const items = pairs.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, marked(text, pattern))]);
  return items.length > 0 && element("dl", { className: "entries" }, items);
}
