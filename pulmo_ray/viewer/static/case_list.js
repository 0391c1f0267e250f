// The table of cases, with its search, filters and sorting.

import { byId, element } from "./page.js";

const PAGE = 200;
const FILTERED = ["label", "call", "status", "fold", "triage", "unfamiliar"];
const MOST_CHOICES = 30;
const TITLES = { patient_id: "Patient", focus_mm: "Focus, mm", rule: "Threshold" };
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const isNumber = (text) => text !== "" && Number.isFinite(Number(text));

export const titleOf = (column) => TITLES[column] ?? column[0].toUpperCase() + column.slice(1);

/** Round what the model computed. Ids and labels stay as they are. */
export function shown(column, text) {
  const isComputed = ["probability", "risk", "prediction", "focus_mm"].includes(column) && isNumber(text);
  return isComputed ? Number(text).toFixed(column === "probability" ? 3 : 2) : text;
}

export class CaseList {
  columns = [];
  cases = [];
  /** The cases that pass the search and filters, in their order. */
  matching = [];
  chosen = null;
  #filters = {};
  #sort = null;
  #onlyErrors = false;
  #limit = PAGE;

  constructor(choose) {
    this.choose = choose;
    byId("search").oninput = () => this.refresh();
    byId("more").onclick = () => {
      this.#limit += 5 * PAGE;
      this.refresh();
    };
    byId("errors").onclick = () => {
      this.#onlyErrors = !this.#onlyErrors;
      this.#sort = this.#onlyErrors ? { column: "probability", sign: -1 } : null;
      this.refresh();
      if (this.#onlyErrors && this.matching.length) choose(this.matching[0]);
    };
  }

  load({ columns, cases }) {
    this.columns = columns;
    this.cases = cases.map((one) => ({ ...one, values: Object.fromEntries(columns.map((c, i) => [c, one.cells[i]])) }));
    [this.#filters, this.#sort, this.#onlyErrors, this.chosen] = [{}, null, false, null];
    const errors = cases.filter((one) => one.isError).length;
    byId("errors").hidden = !errors;
    byId("errors").textContent = `Errors, surest first (${errors})`;
    byId("filters").replaceChildren(...columns.filter((c) => FILTERED.includes(c)).flatMap((c) => this.#filter(c)));
    this.refresh();
  }

  #filter(column) {
    const values = [...new Set(this.cases.map((one) => one.values[column]))].filter(Boolean).sort(inOrder);
    if (!values.length || values.length > MOST_CHOICES) return [];
    const select = element("select", { ariaLabel: titleOf(column) }, new Option(`Any ${column}`, ""));
    select.append(...values.map((value) => new Option(value, value)));
    select.onchange = () => {
      this.#filters[column] = select.value;
      this.refresh();
    };
    return [select];
  }

  #passes(one, words) {
    const text = [one.id, one.note, ...one.cells, ...one.slides].join(" ").toLowerCase();
    const filters = Object.entries(this.#filters).every(([column, value]) => !value || one.values[column] === value);
    return filters && (one.isError || !this.#onlyErrors) && words.every((word) => text.includes(word));
  }

  #compare(first, second) {
    const { column, sign } = this.#sort;
    const [a, b] = [first, second].map((one) => (column === "case" ? one.id : one.values[column]));
    if (a === "" || b === "") return (a === "") - (b === "");
    return sign * (isNumber(a) && isNumber(b) ? a - b : inOrder(a, b));
  }

  refresh() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    this.matching = this.cases.filter((one) => this.#passes(one, words));
    if (this.#sort) this.matching.sort((a, b) => this.#compare(a, b));
    this.#limit = Math.max(this.#limit, this.matching.indexOf(this.chosen) + 1);
    const columns = this.columns.filter((column) => !["patient_id", "fold", "rule"].includes(column));
    const headings = ["case", ...columns].map((column) => this.#heading(column));
    byId("cases").tHead.replaceChildren(element("tr", {}, ...headings));
    byId("cases").tBodies[0].replaceChildren(
      ...this.matching.slice(0, this.#limit).map((one) => this.#row(one, columns)),
    );
    byId("more").hidden = this.matching.length <= this.#limit;
    byId("errors").ariaPressed = String(this.#onlyErrors);
    byId("count").textContent = `${this.matching.length} of ${this.cases.length} cases`;
  }

  #heading(column) {
    const sign = this.#sort?.column === column ? this.#sort.sign : 0;
    const onclick = () => {
      this.#sort = { column, sign: sign === 1 ? -1 : 1 };
      this.refresh();
    };
    return element("th", {}, element("button", { onclick }, titleOf(column) + ["▼", "", "▲"][sign + 1]));
  }

  #row(one, columns) {
    const name = element("td", { title: `${one.id}\n${one.note}`.trim() }, one.id + (one.note ? " ✎" : ""));
    const cells = columns.map((column) => {
      const [title, isWrong] = [one.values[column], one.isError && column === "call"];
      return element("td", { title, className: isWrong ? "error" : "" }, (isWrong ? "✗ " : "") + shown(column, title));
    });
    const properties = { ariaSelected: String(one === this.chosen), onclick: () => this.choose(one) };
    return element("tr", properties, name, ...cells);
  }

  mark(one) {
    this.chosen = one;
    this.refresh();
    byId("cases").querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
  }

  /** Open the next case, or with -1 the one before. */
  step(by) {
    const next = this.matching[this.matching.indexOf(this.chosen) + by];
    if (next) this.choose(next);
  }
}
