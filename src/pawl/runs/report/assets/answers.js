"use strict";
// Held-out prompts, with the answers from before and after training.

const CHANGES = { better: "Better", worse: "Worse", same: "Same score", unscored: "Unscored" };
const PAIRS_AT_ONCE = 3;

const pairTexts = (pair) => [pair.place, pair.reference, ...pair.opening, ...pair.before.messages, ...pair.after.messages];

function pairCard(pair, { metric, models }, pattern) {
  const side = (title, model, { messages, score }) =>
    div(
      "episode",
      div("heading", element("b", {}, title), span("", model.name), span("last muted", `${metric} ${figure(score)}`)),
      messages.map((message) => messageBlock(message, pattern, messages.length > 1 ? message.role : null)),
    );
  const change = pair.change === "same" ? "same score" : pair.gain === null ? "unscored" : signed(pair.gain);
  return div(
    "card pair",
    div(
      "heading",
      span(`badge ${pair.change}`, change),
      pair.type && span("badge", pair.type),
      span("muted", marked(pair.place, pattern)),
    ),
    openingBlocks(pair.opening, pattern),
    pair.reference !== null && messageBlock({ text: pair.reference }, pattern, "reference", "reference"),
    div("sides", side("Before", models.before, pair.before), side("After", models.after, pair.after)),
  );
}

/** Fills `body`, as the reader left it in `place`. Returns a function that gives the place as it is then. */
function showAnswers(body, answers, place = {}) {
  const { pairs, counts, metric, models } = answers;
  if (!pairs.length) {
    body.replaceChildren(paragraph("card muted", "This run has no held-out answers."));
    return () => ({});
  }
  setOwnParts(pairs.map((pair) => pair.opening));
  const kinds = Object.keys(CHANGES).filter((kind) => counts[kind]);
  const total = kinds.reduce((sum, kind) => sum + counts[kind], 0);
  const change = menu("change", [["", "All"], ...kinds.map((kind) => [kind, CHANGES[kind]])]);
  const type = typeMenu(pairs);
  const search = element("input", { type: "search", name: "search" });
  const inputs = { Change: change, Type: type, Search: search };
  const tally = element("p", { className: "tally", role: "status" });
  const list = div("");
  let limit;

  function show(most = PAIRS_AT_ONCE) {
    limit = most;
    const pattern = searchPattern(search.value);
    const found = pairs.filter(
      (pair) =>
        (!change.value || pair.change === change.value) &&
        (!type.value || pair.type === type.value) &&
        (!pattern || countMatches(pairTexts(pair), pattern)),
    );
    const label = `Show more (${whole(found.length - limit)} left)`;
    const more = element("button", { className: "more", onclick: () => show(limit + 10) }, label);
    const cards = found.slice(0, limit).map((pair) => pairCard(pair, answers, pattern));
    list.replaceChildren(...cards, found.length > limit ? more : "");
    if (!found.length) list.append(paragraph("card muted", "No answer matches."));
    tally.textContent = searchTally(found, pairs, "prompts", pairTexts, pattern);
    revealMatches(list);
  }

  const changes = kinds.map((kind) => `${whole(counts[kind])} ${CHANGES[kind].toLowerCase()}`).join(", ");
  const sample = pairs.length < total ? ` This page has a sample of ${whole(pairs.length)}, with some of each kind.` : "";
  const named = (model) => `${model.name} (${model.source})`;
  body.replaceChildren(
    paragraph("lead", `${whole(total)} held-out prompts: ${changes}. The largest changes come first.${sample}`),
    paragraph("lead models", `Scored by ${metric}. Before is ${named(models.before)}, and after is ${named(models.after)}.`),
    controls(inputs, () => show(), place.values),
    tally,
    list,
  );
  show(place.limit);
  return () => ({ values: valuesOf(inputs), limit });
}
