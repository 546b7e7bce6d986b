"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => document.querySelectorAll(selector);
const runMenu = document.getElementById("run");
const stored = storedPlace();
let shown;

function showRun(index, place = {}) {
  const run = data.runs[index];
  for (const part of all("[data-run]")) part.hidden = Number(part.dataset.run) !== index;
  for (const label of all(".whose")) label.textContent = run.name;
  const [answers, rollouts] = ["#answers .body", "#rollouts .body"].map((body) => document.querySelector(body));
  shown = {
    name: run.name,
    answers: answers && showAnswers(answers, run.answers, place.answers),
    rollouts: rollouts && showRollouts(rollouts, run.rollouts, place.rollouts),
  };
  if (runMenu) runMenu.value = index;
}

for (const { id } of all("section:not(#stopped)")) {
  document.querySelector("nav").append(element("a", { href: `#${id}` }, id[0].toUpperCase() + id.slice(1)));
}
runMenu?.addEventListener("change", () => showRun(Number(runMenu.value)));
for (const button of all("[data-choose]")) button.onclick = () => showRun(Number(button.dataset.choose));

// Every card is in place before any chart measures its width.
const chartPlaces = Object.fromEntries(data.charts.map(({ title }) => [title, stored.charts?.[title] ?? { hidden: [] }]));
const drawings = data.charts.map((chart) => addChart(chart, data.runs, chartPlaces[chart.title]));
for (const list of all("nav, .legend, .chips, #runs tbody")) oneTabStop(list);

// A sweep's arms change places, so the run is found by its name.
const storedRun = data.runs.findIndex((run) => run.name === stored.run);
showRun(Math.max(0, storedRun), storedRun < 0 ? {} : stored);
restoreFolds(stored.folds ?? {});
restoreFocus(stored.focus);
if (history.scrollRestoration === "manual") {
  restoreScroll(stored.scroll ?? { y: 0 });
  addEventListener("load", () => setTimeout(() => (history.scrollRestoration = "auto")));
}

function keepPlace() {
  const place = { run: shown.name, answers: shown.answers?.(), rollouts: shown.rollouts?.(), charts: chartPlaces };
  Object.assign(place, { folds: foldsPlace(), focus: focusPlace(), scroll: scrollPlace() });
  return storePlace(place) || storePlace({ ...place, rollouts: { ...place.rollouts, groups: [] } });
}

function reloadInPlace() {
  if (keepPlace()) history.scrollRestoration = "manual";
  location.reload();
}

async function drawCharts() {
  document.body.ariaBusy = true;
  for (const draw of drawings) {
    await new Promise((resolve) => setTimeout(resolve)); // the page stays usable meanwhile
    await draw();
  }
  document.body.ariaBusy = false;
}

addEventListener("pagehide", keepPlace);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts().then(() => data.live && followRun(data.live, reloadInPlace));
