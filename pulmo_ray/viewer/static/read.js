// The case form of a reader study. The clock runs only while a slide is in view.

import { address, ask, byId, element, Refusal, tell } from "./page.js";
import { offerSlides, Stage } from "./stage.js";

const RETRY_MS = 1000;

/** Counts a case's seconds. The browser keeps them, so neither a reload nor the server's restart loses any. */
class Clock {
  #since = null;

  constructor(caseId) {
    this.key = `pulmo seconds ${caseId}`;
    this.seconds = Number(localStorage.getItem(this.key));
  }

  start() {
    this.#since ??= performance.now();
  }

  /** Store the time so far. A gap of many seconds between ticks means that the computer slept. */
  tick() {
    if (this.#since === null) return;
    const now = performance.now();
    this.seconds += Math.min((now - this.#since) / 1000, 5);
    this.#since = now;
    localStorage.setItem(this.key, this.seconds);
  }

  stop() {
    this.tick();
    this.#since = null;
  }
}

const stage = new Stage();
let current = null;
let clock = null;
let slideNumber = 0;
let places = [];
let isPaused = true;
let isSending = false;

/** Ask until the server answers. */
async function persist(path, body) {
  for (;;) {
    try {
      const reply = await ask(path, {}, body);
      tell("state", "");
      return reply;
    } catch (error) {
      if (error instanceof Refusal) throw error;
      tell("state", "The server does not answer. Keep this page open: it is trying again, and nothing is lost.");
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

function radios(id, name, legend, values) {
  const labels = values.map((value) =>
    element(
      "label",
      { className: "choice" },
      element("input", { type: "radio", name, value, required: true }),
      ` ${value}`,
    ),
  );
  byId(id).replaceChildren(element("legend", {}, legend), ...labels);
}

function endWith(title, text) {
  current = null;
  stage.close();
  stage.notice(title, text);
  offerSlides([]);
  byId("case").textContent = "Reader study";
  byId("form").hidden = byId("resume").hidden = true;
}

async function nextCase() {
  endWith("Opening the next case…");
  const state = await persist("current").catch((error) => ({ closed: error.message }));
  if (state.reader) {
    byId("who").textContent = `${state.reader}, period ${state.period}: ${state.done} of ${state.total} answered`;
    Object.assign(byId("progress"), { max: state.total, value: state.done });
  }
  if (state.closed) return endWith("This period is not open yet", state.closed);
  if (!state.case) return endWith("You have finished this period", "Thank you. Your answers are saved.");
  [current, clock, slideNumber, places] = [state.case, new Clock(state.case.id), 0, []];
  byId("case").textContent = `Case ${current.id}`;
  radios("diagnoses", "diagnosis", current.task ? `Diagnosis: ${current.task}` : "Diagnosis", current.choices);
  radios("confidences", "confidence", "Confidence", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
  tell("suggestion", current.suggestion && `The model suggests: ${current.suggestion}`);
  byId("pass").hidden = current.slides.every(Boolean);
  if (isPaused || document.hidden) pause("Ready when you are", "Start");
  else resume();
}

function showSlide(number) {
  if (stage.slide) places[slideNumber] = stage.place();
  slideNumber = number;
  offerSlides(
    current.slides.map((_, index) => `Slide ${index + 1} of ${current.slides.length}`),
    number,
    showSlide,
  );
  if (!current.slides[number]) {
    stage.close();
    return stage.notice("This slide cannot be shown", "Please tell the organiser. You may pass this case.");
  }
  const path = `cases/${current.id}/${number}`;
  stage.open(
    current.slides[number],
    (level, column, row) => address(`${path}/${level}/${column}/${row}.jpg`),
    places[number],
  );
}

function pause(title = "Paused", action = "Continue") {
  isPaused = true;
  if (!current || isSending) return;
  clock.stop();
  if (stage.slide) places[slideNumber] = stage.place();
  stage.close();
  stage.notice(title, "The time is recorded while a slide is in view. Leaving this tab pauses it.");
  offerSlides([]);
  byId("form").hidden = true;
  tell("resume", action);
}

function resume() {
  isPaused = false;
  byId("form").hidden = false;
  byId("resume").hidden = true;
  showSlide(slideNumber);
}

async function send(verdict) {
  if (isSending) return;
  isSending = byId("form").inert = true;
  const problem = await persist(`cases/${current.id}`, verdict).then(
    () => "",
    (error) => error.message,
  );
  if (!problem) localStorage.removeItem(clock.key);
  isSending = byId("form").inert = false;
  await nextCase();
  tell("state", problem && `The last answer was not stored. ${problem}`);
}

stage.onPicture = () => isSending || clock.start();
setInterval(() => clock?.tick(), 500);
byId("resume").onclick = resume;
byId("pause").onclick = () => pause();
byId("pass").onclick = () => send({ diagnosis: null, confidence: null, seconds: null });
// Otherwise the arrows, which are meant for the slide, would change the choice that was just clicked.
byId("form").onchange = (event) => event.target.matches(":focus-visible") || event.target.blur();
byId("form").onclick = (event) => event.detail && setTimeout(() => document.activeElement.blur());
byId("form").onsubmit = (event) => {
  event.preventDefault();
  clock.stop();
  if (!clock.seconds) return tell("state", "Please wait until the slide is shown.");
  const form = new FormData(byId("form"));
  const seconds = Math.max(Number(clock.seconds.toFixed(2)), 0.01);
  send({ diagnosis: form.get("diagnosis"), confidence: Number(form.get("confidence")), seconds });
};
document.addEventListener("visibilitychange", () => document.hidden && !isPaused && pause());
nextCase();
