// Puts figures into words. A no-break space keeps each with its unit.

export const count = (number) => number.toLocaleString();
export const speed = (value) => value.toFixed(value < 10 ? 1 : 0);
export const joined = (...facts) => facts.filter(Boolean).join(" · ");

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)}\u00a0GiB` : `${Math.round(bytes / 2 ** 20)}\u00a0MiB`;
}

export function seconds(value) {
  if (value < 1) return `${Math.round(value * 1000)}\u00a0ms`;
  if (value < 180) return `${value.toFixed(1)}\u00a0s`;
  return `${Math.round(value / 60)}\u00a0min`;
}

/** Gives the time of day, and the date too if that is not today's. */
export function clock(unixTime) {
  const date = new Date(unixTime * 1000);
  const time = date.toLocaleTimeString([], { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${time}`;
}
