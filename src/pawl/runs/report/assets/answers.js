"use strict";
// Held-out prompts, with the answers from before and after training.

const CHANGES = { better: "Better", worse: "Worse", same: "Same score", unscored: "Unscored" };
const PAIRS_AT_ONCE = 3;

function pairCard(pair) {
  const side = (title, { messages, score }) =>
    div(
      "episode",
      div("heading", element("b", {}, title), span("last muted", figure(score))),
      messages.map((message) => messageBlock(message, messages.length > 1 ? message.role : null)),
    );
  const change = pair.change === "same" ? "same score" : pair.gain === null ? "unscored" : signed(pair.gain);
  return div(
    "card pair",
    div("heading", span(`badge ${pair.change}`, change), pair.type && span("badge", pair.type), span("muted", pair.place)),
    openingBlocks(pair.opening),
    div("sides", side("Before", pair.before), side("After", pair.after)),
  );
}

function answerBrowser({ pairs, counts }) {
  if (!pairs.length) return [paragraph("card muted", "This run has no held-out answers.")];
  const kinds = Object.keys(CHANGES).filter((kind) => counts[kind]);
  const total = kinds.reduce((sum, kind) => sum + counts[kind], 0);
  const change = menu("change", [["", "All"], ...kinds.map((kind) => [kind, CHANGES[kind]])]);
  const type = typeMenu(pairs);
  const search = element("input", { type: "search", name: "search" });
  const list = div("");

  function show(limit = PAIRS_AT_ONCE) {
    const found = pairs.filter(
      (pair) =>
        (!change.value || pair.change === change.value) &&
        (!type.value || pair.type === type.value) &&
        mentions([...pair.opening, ...pair.before.messages, ...pair.after.messages], search.value),
    );
    const label = `Show more (${whole(found.length - limit)} left)`;
    const more = element("button", { className: "more", onclick: () => show(limit + 10) }, label);
    list.replaceChildren(...found.slice(0, limit).map(pairCard), found.length > limit ? more : "");
    if (!found.length) list.append(paragraph("card muted", "No answer matches."));
  }

  show();
  const tally = kinds.map((kind) => `${whole(counts[kind])} ${CHANGES[kind].toLowerCase()}`).join(", ");
  const sample = pairs.length < total ? ` This page has a sample of ${whole(pairs.length)}, with some of each kind.` : "";
  return [
    paragraph("lead", `${whole(total)} held-out prompts: ${tally}. The largest changes come first.${sample}`),
    controls({ Change: change, Type: type, Search: search }, () => show()),
    list,
  ];
}
