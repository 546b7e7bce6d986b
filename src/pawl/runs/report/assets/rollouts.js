"use strict";
// The groups that were trained on: a list to filter, and the chosen group's episodes side by side.

const GROUPS_LISTED = 200;
const KINDS = {
  All: () => true,
  "Rewards differ": (group) => group.episodes.some((episode) => episode.advantage),
  Tied: (group) => group.mean !== null && group.episodes.every((episode) => !episode.advantage),
  "Some unscored": (group) => group.episodes.some((episode) => episode.reward === null),
};
const lastIfNull = (value) => value ?? Number.MAX_VALUE;
const ORDERS = {
  "Latest first": (a, b) => b.step - a.step,
  "Earliest first": (a, b) => a.step - b.step,
  "Highest reward": (a, b) => byReward(a.mean, b.mean),
  "Lowest reward": (a, b) => lastIfNull(a.mean) - lastIfNull(b.mean),
};

function byReward(a, b) {
  return (b ?? -Number.MAX_VALUE) - (a ?? -Number.MAX_VALUE);
}

const scores = (group) => group.episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
const allMessages = (group) => [...group.opening, ...group.episodes.flatMap((episode) => episode.messages)];

/** Episodes that are alike in every way share a card. */
function withCounts(episodes) {
  const keys = episodes.map((episode) => JSON.stringify(episode));
  return distinct(keys).map((key) => ({ ...JSON.parse(key), count: keys.filter((other) => other === key).length }));
}

function episodeCard(episode) {
  let turn = 0;
  const messages = episode.messages.map((message) => {
    if (!message.sampled) return messageBlock(message);
    const paid = episode.turnRewards[turn++] ?? null;
    const state = episode.trained === null ? null : episode.trained ? "trained" : "not trained";
    const label = [message.role, state, paid !== null && `turn reward ${figure(paid)}`].filter(Boolean).join(" · ");
    return messageBlock(message, label, episode.trained ? "trained" : "");
  });
  const facts = [
    ...(episode.rewards.length > 1 ? episode.rewards.map(([name, value]) => `${name} ${figure(value)}`) : []),
    episode.tokens !== null && `${whole(episode.tokens)} tokens`,
    episode.stop !== "eos" && `stopped by ${episode.stop}`,
    episode.staleness > 0 && `staleness ${episode.staleness}`,
  ];
  return div(
    "episode",
    div(
      "heading",
      element("b", {}, episode.reward === null ? "unscored" : `reward ${figure(episode.reward)}`),
      episode.advantage !== null && span(`last advantage ${tone(episode.advantage)}`, `advantage ${signed(episode.advantage)}`),
    ),
    div("role", episode.count > 1 && span("badge", `${episode.count} alike`), " ", facts.filter(Boolean).join(" · ")),
    messages,
    entries(episode.notes),
  );
}

function groupView(group) {
  const where = [`Step ${whole(group.step)}`, group.round && `round ${group.round}`].filter(Boolean).join(", ");
  return [
    div(
      "heading",
      element("b", {}, where),
      group.type && span("badge", group.type),
      KINDS.Tied(group) && span("badge inconclusive", "tied"),
      span("muted", group.place),
    ),
    ...openingBlocks(group.opening),
    folded("the row's columns", entries(group.row)),
    div("sides", withCounts(group.episodes).map(episodeCard)),
  ];
}

/** A bar for each episode, on the scale of all the run's rewards. */
function rewardBars(group, [low, high]) {
  const bars = group.episodes.map(({ reward, advantage }) => {
    const height = reward === null ? 0 : 2 + (16 * (reward - low)) / (high - low || 1);
    return element("i", { className: tone(advantage), style: `height: ${height}px` });
  });
  return span("bars", bars);
}

function groupRow(group, range) {
  const prompt = [...group.opening, ...group.episodes[0].messages.slice(0, 1).filter((message) => !message.sampled)].at(-1);
  return element(
    "button",
    { ariaPressed: false },
    span("step muted", `step ${whole(group.step)}`),
    group.type && span("badge", group.type),
    span("prompt", (prompt?.text ?? group.place).slice(0, 300)),
    rewardBars(group, range),
    span("figure", figure(group.mean)),
  );
}

function rolloutBrowser({ groups, total }) {
  if (!groups.length) return [paragraph("card muted", "This run has no rollouts.")];
  for (const group of groups) {
    group.mean = mean(scores(group));
    group.episodes.sort((a, b) => byReward(a.reward, b.reward));
  }
  const range = groups.flatMap(scores).reduce(([low, high], r) => [Math.min(low, r), Math.max(high, r)], [0, -Infinity]);
  const steps = distinct(groups.map((group) => group.step));
  const names = (choices) => Object.keys(choices).map((name) => [name, name]);

  const step = menu("step", [["", "All"], ...steps.map((number) => [number, whole(number)])]);
  const type = typeMenu(groups);
  const kind = menu("kind", names(KINDS));
  const [least, most] = ["least", "most"].map((name) => element("input", { type: "number", step: "any", name }));
  const order = menu("order", names(ORDERS));
  const search = element("input", { type: "search", name: "search" });
  const list = div("card groups");
  const detail = div("card group");

  const matches = (group) =>
    (!step.value || group.step === Number(step.value)) &&
    (!type.value || group.type === type.value) &&
    KINDS[kind.value](group) &&
    (!least.value || (group.mean !== null && group.mean >= least.valueAsNumber)) &&
    (!most.value || (group.mean !== null && group.mean <= most.valueAsNumber)) &&
    mentions(allMessages(group), search.value);

  function choose(group, row) {
    for (const other of list.querySelectorAll("button")) other.ariaPressed = other === row;
    detail.replaceChildren(...groupView(group));
  }

  function show() {
    const found = groups.filter(matches).sort(ORDERS[order.value]);
    const rows = found.slice(0, GROUPS_LISTED).map((group) => {
      const row = groupRow(group, range);
      row.onclick = () => choose(group, row);
      return row;
    });
    const unlisted = found.length - rows.length;
    list.replaceChildren(...rows);
    list.scrollTop = 0;
    if (unlisted) list.append(paragraph("muted small", `${whole(unlisted)} more match. Choose a step to see them.`));
    if (!found.length) list.append(paragraph("muted", "No group matches."));
    else choose(found[0], rows[0]);
    detail.hidden = !found.length;
  }

  list.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (next?.tagName !== "BUTTON") return;
    event.preventDefault();
    next.focus();
    next.click();
  };

  show();
  const coverage =
    groups.length < total
      ? `A sample of ${whole(groups.length)} of ${whole(total)} groups: the first ones of ${whole(steps.length)} steps ` +
        "spread over the run. rollouts.jsonl has them all."
      : `All ${whole(total)} groups.`;
  const inputs = { Step: step, Type: type, Groups: kind, "Mean reward from": least, to: most, Order: order, Search: search };
  return [
    paragraph("lead", `${coverage} Training moves towards the answers with a positive advantage.`),
    controls(inputs, show),
    list,
    detail,
  ];
}
