"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => document.querySelectorAll(selector);
const runMenu = document.getElementById("run");

function showRun(index) {
  const run = data.runs[index];
  for (const part of all("[data-run]")) part.hidden = Number(part.dataset.run) !== index;
  for (const label of all(".whose")) label.textContent = run.name;
  document.querySelector("#answers .body")?.replaceChildren(...answerBrowser(run.answers));
  document.querySelector("#rollouts .body")?.replaceChildren(...rolloutBrowser(run.rollouts));
  if (runMenu) runMenu.value = index;
}

for (const { id } of all("section")) {
  document.querySelector("nav").append(element("a", { href: `#${id}` }, id[0].toUpperCase() + id.slice(1)));
}
runMenu?.addEventListener("change", () => showRun(Number(runMenu.value)));
for (const button of all("[data-choose]")) button.onclick = () => showRun(Number(button.dataset.choose));
showRun(0);

// Every card is in place before any chart measures its width.
const drawings = data.charts.map((chart) => addChart(chart, data.runs));

async function drawCharts() {
  document.body.ariaBusy = true;
  for (const draw of drawings) {
    await new Promise((resolve) => setTimeout(resolve)); // the page stays usable meanwhile
    await draw();
  }
  document.body.ariaBusy = false;
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts();
