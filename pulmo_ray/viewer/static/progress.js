// The organiser's page: how far each reader is. It shows no diagnoses.

import { ask, byId, element, tell } from "./page.js";

const REFRESH_MS = 5000;

function row({ reader, token, periods, unread, seconds, last, closed }, period) {
  const [done, total] = periods[period - 1];
  const state = closed || (done === total ? "Finished." : done ? "Reading." : "Not started.");
  const cells = [
    [reader],
    ...periods.map(([value, max]) => [element("progress", { max, value }), `${value} of ${max}`]),
    [seconds ? `${Math.round(seconds)} s` : ""],
    [last ? new Date(last).toLocaleString() : ""],
    [state, unread ? ` Passed ${unread} whose slides could not be shown.` : ""],
    [element("a", { href: `?token=${token}`, target: "_blank" }, "Private link")],
  ];
  return element("tr", {}, ...cells.map((children) => element("td", {}, ...children)));
}

async function refresh() {
  try {
    const { period, readers } = await ask("progress");
    byId("title").textContent = `Reader study, period ${period}`;
    byId("readers").replaceChildren(...readers.map((reader) => row(reader, period)));
    tell("state", "");
  } catch (error) {
    tell("state", error.message);
  }
  setTimeout(refresh, REFRESH_MS);
}

refresh();
