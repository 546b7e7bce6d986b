"use strict";
// The groups that were trained on: a list to filter, and the chosen group's episodes side by side.

const GROUPS_LISTED = 200;
const LONG_OPENING = 30;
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
const groupKey = (group) => `${group.step} ${group.draw} ${group.place}`;
const episodeTexts = (episode) => [...episode.messages, ...episode.notes.map(([, text]) => text)];
const groupTexts = (group) => [group.place, ...group.opening, ...group.cards.flatMap(episodeTexts)];

/** Episodes that are alike in every way share a card. */
function withCounts(episodes) {
  const keys = episodes.map((episode) => JSON.stringify(episode));
  return distinct(keys).map((key) => ({ ...JSON.parse(key), count: keys.filter((other) => other === key).length }));
}

function episodeCard(episode, pattern) {
  let turn = 0;
  const messages = episode.messages.map((message) => {
    if (!message.sampled) return messageBlock(message, pattern);
    const paid = episode.turnRewards[turn++] ?? null;
    const state = episode.trained === null ? null : episode.trained ? "trained" : "not trained";
    const label = [message.role, state, paid !== null && `turn reward ${figure(paid)}`].filter(Boolean).join(" · ");
    return messageBlock(message, pattern, label, episode.trained ? "trained" : "");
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
    entries(episode.notes, pattern),
  );
}

function groupView(group, pattern) {
  const where = [`Step ${whole(group.step)}`, group.round && `round ${group.round}`].filter(Boolean).join(", ");
  return [
    div(
      "heading",
      element("b", {}, where),
      group.type && span("badge", group.type),
      KINDS.Tied(group) && span("badge inconclusive", "tied"),
      span("muted", marked(group.place, pattern)),
    ),
    ...openingBlocks(group.opening, pattern),
    folded("the row's columns", entries(group.row)),
    div("sides", group.cards.map((episode) => episodeCard(episode, pattern))),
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

/** Without a long opening that all prompts share, which would make every row read the same. */
function promptLine({ text, own: [from, to] = [0, Infinity] }, pattern) {
  const start = from > LONG_OPENING ? from : 0;
  const line = { text: text.slice(start, start + 300), own: [from - start, to - start] };
  return span("prompt", start > 0 && "…", marked(line, pattern));
}

function groupRow(group, range, pattern) {
  const prompt = [...group.opening, ...group.episodes[0].messages.slice(0, 1).filter((message) => !message.sampled)].at(-1);
  return element(
    "button",
    { ariaPressed: false },
    span("step muted", `step ${whole(group.step)}`),
    group.type && span("badge", group.type),
    promptLine(prompt ?? { text: group.place }, pattern),
    pattern && span("badge matches", whole(countMatches(groupTexts(group), pattern))),
    rewardBars(group, range),
    span("figure", figure(group.mean)),
  );
}

/** The sample, with any groups that the reader had before them and that a later edition no longer has. */
function groupsToShow(sampled, kept) {
  const keys = new Set(sampled.map(groupKey));
  const lastStep = sampled.at(-1).step;
  const groups = [...sampled, ...kept.filter((group) => !keys.has(groupKey(group)) && group.step <= lastStep)];
  for (const group of groups) {
    group.mean = mean(scores(group));
    group.episodes.sort((a, b) => byReward(a.reward, b.reward));
    group.cards = withCounts(group.episodes);
    for (const message of group.opening) delete message.own;
  }
  setOwnParts(groups.map((group) => group.opening));
  return groups.sort((a, b) => a.step - b.step || a.draw - b.draw);
}

function coverage(groups, total, isLastWhole) {
  if (groups.length >= total) return `All ${whole(total)} groups.`;
  const steps = distinct(groups.map((group) => group.step)).length;
  const which = isLastWhole
    ? `the whole of the last step, and the first groups of ${whole(steps - 1)} more spread over the run`
    : `the first groups of ${whole(steps)} steps spread over the run. The last step is too large to show whole`;
  return `A sample of ${whole(groups.length)} of ${whole(total)} groups: ${which}. rollouts.jsonl has them all.`;
}

/** Fills `body`, as the reader left it in `place`. Returns a function that gives the place as it is then. */
function showRollouts(body, rollouts, place = {}) {
  if (!rollouts.groups.length) {
    body.replaceChildren(paragraph("card muted", "This run has no rollouts."));
    return () => ({});
  }
  const groups = groupsToShow(rollouts.groups, place.groups ?? []);
  const range = groups.flatMap(scores).reduce(([low, high], r) => [Math.min(low, r), Math.max(high, r)], [0, -Infinity]);
  const steps = distinct(groups.map((group) => group.step));
  const names = (choices) => Object.keys(choices).map((name) => [name, name]);

  const step = menu("step", [["", "All"], ...steps.map((number) => [number, whole(number)])]);
  const type = typeMenu(groups);
  const kind = menu("kind", names(KINDS));
  const [least, most] = ["least", "most"].map((name) => element("input", { type: "number", step: "any", name }));
  const order = menu("order", names(ORDERS));
  const search = element("input", { type: "search", name: "search" });
  const inputs = { Step: step, Type: type, Groups: kind, "Mean reward from": least, to: most, Order: order, Search: search };
  const tally = element("p", { className: "tally", role: "status" });
  const list = div("card groups");
  const detail = div("card group");
  let pattern = null;
  let chosen = null; // by the reader. Otherwise the first in the list is shown.

  const matches = (group) =>
    (!step.value || group.step === Number(step.value)) &&
    (!type.value || group.type === type.value) &&
    KINDS[kind.value](group) &&
    (!least.value || (group.mean !== null && group.mean >= least.valueAsNumber)) &&
    (!most.value || (group.mean !== null && group.mean <= most.valueAsNumber)) &&
    (!pattern || countMatches(groupTexts(group), pattern));

  function open(group, row) {
    for (const other of list.querySelectorAll("button")) other.ariaPressed = other === row;
    setTabStop(list, row ?? list.firstChild);
    detail.replaceChildren(...groupView(group, pattern));
    revealMatches(detail);
  }

  function show(key) {
    pattern = searchPattern(search.value);
    const found = groups.filter(matches).sort(ORDERS[order.value]);
    const lastListed = found[GROUPS_LISTED - 1];
    const listed = found.filter((group, index) => index < GROUPS_LISTED || group.step === lastListed.step);
    const rows = listed.map((group) => {
      const row = groupRow(group, range, pattern);
      row.onclick = () => open((chosen = group), row);
      return row;
    });
    const unlisted = found.length - rows.length;
    list.replaceChildren(...rows);
    list.scrollTop = 0;
    tally.textContent = searchTally(found, groups, "groups", groupTexts, pattern);
    detail.hidden = !found.length;
    chosen = found.find((group) => groupKey(group) === key);
    if (unlisted) list.append(paragraph("muted small", `${whole(unlisted)} more match. Choose a step to see them.`));
    if (!found.length) list.append(paragraph("muted", "No group matches."));
    else open(chosen ?? found[0], rows[chosen ? listed.indexOf(chosen) : 0]);
  }

  const lead = coverage(groups, rollouts.total, rollouts.isLastWhole);
  body.replaceChildren(
    paragraph("lead", `${lead} Training moves towards the answers with a positive advantage.`),
    controls(inputs, () => show(), place.values),
    tally,
    list,
    detail,
  );
  oneTabStop(list, (row) => row.click());
  show(place.chosen);
  const row = chosen && list.querySelector("[aria-pressed=true]");
  list.scrollTop = row ? row.offsetTop - place.rowTop : (place.listTop ?? 0);

  return () => {
    const isInUse = (group) => group === chosen || group.step === Number(step.value);
    return {
      values: valuesOf(inputs),
      chosen: chosen && groupKey(chosen),
      groups: groups.filter(isInUse).map((group) => ({ ...group, cards: [] })),
      listTop: list.scrollTop,
      rowTop: (list.querySelector("[aria-pressed=true]")?.offsetTop ?? 0) - list.scrollTop,
    };
  };
}
