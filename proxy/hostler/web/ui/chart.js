// The charts of the latest requests. Each request is a dot, in the colour of its model and format.

import { byId, element, empty, shape, show } from "./dom.js";
import { clock, seconds, speed } from "./words.js";

const LEFT = 56;
const RIGHT = 6;
const TOP = 8;
const BOTTOM = 20;
const MOST_SERIES = 5; // The others share one grey, so that the legend stays short.

export function drawCharts(requests) {
  const served = requests.filter((request) => request.ttft_seconds !== null);
  const series = seriesOf(served);
  drawChart("speed", series, "tokens_per_second", speed);
  drawChart("ttft", series, "ttft_seconds", seconds);
}

/** Groups the requests. The most used get colours, in the order of their names, which changes less than their use. */
function seriesOf(requests) {
  const nameOf = (request) => (request.format === "other" ? request.model : `${request.model}:${request.format}`);
  const mostUsedFirst = [...Map.groupBy(requests, nameOf)].sort((first, second) => second[1].length - first[1].length);
  const named = mostUsedFirst.slice(0, MOST_SERIES).sort((first, second) => first[0].localeCompare(second[0]));
  const series = named.map(([name, own], index) => ({ name, colour: `series-${index}`, requests: own }));
  const rest = mostUsedFirst.slice(MOST_SERIES);
  if (rest.length) series.push({ name: `${rest.length} more`, colour: "queue", requests: rest.flatMap(([, own]) => own) });
  return series;
}

function drawChart(id, series, measure, words) {
  const dots = [];
  const legend = [];
  for (const { name, colour, requests } of series) {
    const measured = requests.filter((request) => request[measure] !== null);
    if (!measured.length) continue;
    legend.push({ name, colour, median: words(median(measured.map((request) => request[measure]))) });
    dots.push(...measured.map((request) => ({ colour, model: request.model, time: request.time, value: request[measure] })));
  }
  show(`${id}-legend`, legend, (entry) =>
    element("li", "", element("span", `key ${entry.colour}`, entry.name), element("span", "soft", ` ${entry.median}`)));
  const picture = { dots, width: byId(id).clientWidth, height: byId(id).clientHeight };
  show(id, [picture], () => (dots.length ? plot(picture, words) : empty("The first reply will show here.")));
}

function plot({ dots, width, height }, words) {
  const top = roundUp(Math.max(...dots.map((dot) => dot.value)));
  const first = Math.min(...dots.map((dot) => dot.time));
  const last = Math.max(...dots.map((dot) => dot.time));
  const x = (time) => LEFT + (width - LEFT - RIGHT) * (last > first ? (time - first) / (last - first) : 0.5);
  const y = (value) => TOP + (height - TOP - BOTTOM) * (1 - value / top);

  const svg = shape("svg", { role: "img", "aria-label": `The last ${dots.length} requests` });
  for (const value of [0, top / 2, top]) {
    svg.append(shape("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, value ? words(value) : "0"));
  }
  svg.append(shape("text", { x: LEFT, y: height }, clock(first)));
  svg.append(shape("text", { x: width, y: height, "text-anchor": "end" }, clock(last)));
  for (const dot of dots.toReversed()) {
    const title = shape("title", {}, `${dot.model}: ${words(dot.value)}`);
    svg.append(shape("circle", { class: dot.colour, cx: x(dot.time), cy: y(dot.value), r: 3 }, title));
  }
  return svg;
}

function median(values) {
  const sorted = values.toSorted((first, second) => first - second);
  const middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value) * unit;
}
