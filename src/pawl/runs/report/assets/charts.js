"use strict";
// The curves, drawn by plotly.js. One run's curves differ in colour; with several runs, colour stands for the run.

const DASHES = [["solid", ""], ["dash", "dashed"], ["dot", "dotted"], ["dashdot", "dashed"]];
const SYMBOLS = [["diamond", "◆"], ["square", "■"], ["triangle-up", "▲"], ["star", "★"]];
const SMOOTH_FROM = 30;

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads tags, entities and `%{...}` in its labels. */
const plotlyText = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

function styledCurves(chart, runs) {
  const labels = distinct(chart.curves.map((curve) => curve.label));
  return chart.curves.map((curve) => {
    const place = labels.indexOf(curve.label);
    const label = curve.kind === "gate" ? `${curve.label} (gate)` : curve.label;
    const isAlone = runs.length === 1;
    const runName = runs[curve.run].name;
    const [dash, key] = DASHES[isAlone ? 0 : place % DASHES.length];
    const [symbol, glyph] = SYMBOLS[isAlone ? 0 : place % SYMBOLS.length];
    return {
      ...curve,
      name: isAlone ? label : labels.length > 1 || curve.kind === "gate" ? `${runName}: ${label}` : runName,
      colour: `series-${(isAlone ? place : curve.run) % 8}`,
      dash,
      symbol,
      glyph: curve.kind === "gate" && glyph,
      key: curve.kind === "gate" ? "gate" : key,
      isSmoothed: chart.is_noisy && curve.kind === "steps" && curve.x.length >= SMOOTH_FROM,
    };
  });
}

/** A centred mean, which does not lag behind the curve. */
function smoothed(values) {
  const reach = 1 + Math.ceil(values.length / 30);
  const near = (at) => values.slice(Math.max(0, at - reach), at + reach + 1).filter((value) => value !== null);
  return values.map((_, at) => mean(near(at)));
}

function traces(curve) {
  const color = themed(curve.colour);
  const isSparse = curve.x.length < 3 || (curve.kind === "watch" && curve.x.length < 40);
  const isGate = curve.kind === "gate";
  const trace = {
    x: curve.x,
    y: curve.y,
    name: plotlyText(curve.name.length > 50 ? `${curve.name.slice(0, 30)}…${curve.name.slice(-19)}` : curve.name),
    mode: isGate ? "markers" : isSparse || curve.y.includes(null) ? "lines+markers" : "lines",
    line: { color, width: 1.7, dash: curve.dash },
    marker: isGate
      ? { color, size: 11, symbol: curve.symbol, line: { color: themed("card"), width: 1.5 } }
      : { color, size: isSparse ? 6 : 3 },
    cliponaxis: false,
  };
  if (!curve.isSmoothed) return [trace];
  return [
    { ...trace, opacity: 0.3, line: { color, width: 1 } },
    { ...trace, y: smoothed(curve.y), mode: "lines", line: { ...trace.line, width: 2 }, hoverinfo: "skip" },
  ];
}

function layout(chart, runs, zoom) {
  const axis = { gridcolor: themed("line"), zeroline: false, automargin: true };
  const lastStep = Math.max(...chart.curves.map((curve) => curve.x.at(-1)));
  const roundStarts = runs.length === 1 && !chart.has_own_steps ? runs[0].roundStarts : [];
  return {
    margin: { l: 8, r: 8, t: 12, b: 26, pad: 4 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("muted") },
    showlegend: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to be able to scroll
    hovermode: "x unified",
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text") }, namelength: -1 },
    xaxis: {
      ...axis,
      showgrid: false,
      nticks: 8,
      tickformat: ",d",
      tickprefix: "step ",
      showtickprefix: "first",
      tickangle: 0,
      hoverformat: ",d",
      spikethickness: 1,
      ...(lastStep < 8 && { dtick: 1 }),
      ...(zoom.xaxis && { range: [...zoom.xaxis] }),
    },
    yaxis: {
      ...axis,
      nticks: 6,
      exponentformat: "e",
      hoverformat: ".4~g",
      rangemode: chart.section === "learning" ? "normal" : "tozero",
      ...(chart.is_share && { tickformat: ".0%", hoverformat: ".1%", range: [0, 1] }),
      ...(zoom.yaxis && { range: [...zoom.yaxis] }),
    },
    shapes: roundStarts.map((x) => ({
      type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below",
      line: { color: themed("muted"), width: 1, dash: "dot" },
    })),
  };
}

function caption(chart, curves) {
  const width = Math.max(...curves.map((curve) => curve.steps_per_point));
  return [
    chart.caption,
    width > 1 && `A point is the ${chart.shows_peaks ? "peak" : "mean"} of up to ${whole(width)} steps.`,
    chart.left_out > 0 && `${whole(chart.left_out)} more curves are left out.`,
  ].filter(Boolean).join(" ");
}

/** Keeps `place.zoom` in step with the plot, so that the zoom outlasts a redraw. */
function trackZoom(plot, place, draw) {
  plot.on("plotly_relayout", (changes) => {
    for (const axis of ["xaxis", "yaxis"]) {
      const isZoomed = Object.keys(changes).some((key) => key.startsWith(`${axis}.range`));
      if (isZoomed) place.zoom = { ...place.zoom, [axis]: [...plot.layout[axis].range] };
    }
  });
  plot.on("plotly_doubleclick", () => {
    place.zoom = {};
    setTimeout(draw);
  });
}

/**
 * Adds the chart's card to its section. Returns a function that draws it in the current colours.
 * `place` holds the zoom and the names of the hidden curves, and changes as the reader changes them.
 */
function addChart(chart, runs, place) {
  const curves = styledCurves(chart, runs);
  const plot = div("plot");
  const options = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
  const isShown = (curve) => !place.hidden.includes(curve.name);
  const draw = () => {
    const isFirst = !plot.on;
    const drawn = Plotly.react(plot, curves.filter(isShown).flatMap(traces), layout(chart, runs, place.zoom ?? {}), options);
    if (isFirst) trackZoom(plot, place, draw);
    return drawn;
  };
  const switches = curves.map((curve) => {
    const key = element("i", { className: `key ${curve.key}`, style: `color: var(--${curve.colour})` }, curve.glyph);
    const button = element("button", { className: "link", ariaPressed: isShown(curve) }, key, curve.name);
    button.onclick = () => {
      place.hidden = isShown(curve) ? [...place.hidden, curve.name] : place.hidden.filter((name) => name !== curve.name);
      button.ariaPressed = isShown(curve);
      draw();
    };
    return button;
  });
  const needsLegend = curves.length > 1 || runs.length > 1 || chart.hides_zero || chart.section === "learning";
  const heading = element("figcaption", {}, element("h3", {}, chart.title), paragraph("", caption(chart, curves)));
  const card = element("figure", { className: "card" }, heading, plot, div("legend", needsLegend && switches));
  document.querySelector(`#${chart.section} .charts`).append(card);
  return draw;
}
