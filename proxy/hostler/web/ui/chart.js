import { byId, clock, element, shape, show } from "./dom.js";

const LEFT = 52, TOP = 6, BOTTOM = 18;

// One dot for each recent request, and one line for each model and format.
export function chart(id, requests, measure, words) {
  const points = requests.filter((each) => each[measure] != null), { clientWidth: width, clientHeight: height } = byId(id);
  const several = new Set(points.map((each) => each.model)).size > 1;
  const name = (each) => `${several ? `${each.model} ` : ""}${each.format.toUpperCase()}`;
  const series = Object.entries(Object.groupBy(points, name)).sort();
  const legend = series.map(([label, own]) => [own[0].format, `${label} median ${words(median(own.map((each) => each[measure])))}`]);
  show(`${id}-legend`, legend, () => legend.map(([format, text]) => element("span", `key ${format}`, text)));
  show(id, [points.length, points.at(-1)?.id, width], () => {
    if (!points.length) return [element("p", "empty", "The first reply will show here.")];
    const top = roundUp(Math.max(...points.map((each) => each[measure]))), first = points[0].time, last = points.at(-1).time;
    const x = (time) => LEFT + (width - LEFT) * (last > first ? (time - first) / (last - first) : 0.5);
    const y = (value) => TOP + (height - TOP - BOTTOM) * (1 - value / top);
    const grid = [0, top / 2, top].flatMap((value) => [
      shape("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, value ? words(value) : "0"),
    ]);
    const times = [[first, LEFT, "start"], [last, width, "end"]].map(([time, at, anchor]) =>
      shape("text", { x: at, y: height, "text-anchor": anchor }, clock(time)));
    const lines = series.map(([, own]) => shape("g", { class: own[0].format },
      shape("polyline", { points: own.map((each) => `${x(each.time)},${y(each[measure])}`).join(" ") }),
      ...own.map((each) => shape("circle", { cx: x(each.time), cy: y(each[measure]), r: 2.75 },
        shape("title", {}, `${each.model}: ${words(each[measure])}`)))));
    return [shape("svg", { role: "img", "aria-label": `The last ${points.length} requests` }, ...grid, ...times, ...lines)];
  });
}

function median(values) {
  const sorted = values.toSorted((a, b) => a - b), middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value) * unit;
}
