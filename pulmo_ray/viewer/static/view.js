// The viewer. The address holds the list, the case, the slide and the place.

import { CaseList, shown, titleOf } from "./case_list.js";
import { Layers } from "./layers.js";
import { MaskEditor } from "./mask_editor.js";
import { address, ask, byId, element, isTyping, tell } from "./page.js";
import { offerSlides, Stage } from "./stage.js";

const stage = new Stage();
const layers = new Layers(stage, fetchMasks);
const editor = new MaskEditor(stage, saveMask);
const caseList = new CaseList((one) => openCase(one));
const folder = await ask("lists");
let list = null;
/** The list, case and slide that are open. A reply for any other object has come too late. */
let open = null;
let masks = null;
let noteTimer = null;
let unsavedNote = null;

function linkTo(place) {
  return `#${new URLSearchParams({ ...open, ...place })}`;
}

function showReport(path) {
  byId("report").hidden = !path;
  byId("report").href = address(`report/${(path ?? "").split("/").map(encodeURIComponent).join("/")}`);
}

async function openList(name) {
  list = { name, ...(await ask("cases", { list: name })) };
  byId("lists").value = name;
  tell("remark", list.remark);
  showReport(list.report);
  caseList.load(list);
}

async function followAddress() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const place = given.width > 0 ? { x: Number(given.x), y: Number(given.y), width: Number(given.width) } : null;
  if (stage.slide && place && ["list", "case", "slide"].every((key) => given[key] === open[key])) {
    return stage.goTo(place);
  }
  const name = folder.lists.includes(given.list) ? given.list : folder.lists[0];
  try {
    if (list?.name !== name) await openList(name);
  } catch (error) {
    return stage.notice("These cases cannot be listed", error.message);
  }
  const one = given.case ? caseList.cases.find(({ id }) => id === given.case) : caseList.cases[0];
  if (one) return openCase(one, given.slide, place);
  stage.notice(given.case ? `There is no case ${given.case}` : "There are no cases", "Choose one from the list.");
}

async function openCase(one, slide, place) {
  if (editor.hasChanges && !confirm("Leave the corrected tissue unsaved?")) return;
  if (!(await saveNote()) && !confirm("The note could not be saved. Leave it?")) return;
  const mine = { list: list.name, case: one.id, slide: one.slides.includes(slide) ? slide : one.slides[0] };
  [open, masks, unsavedNote] = [mine, null, null];
  history.replaceState(null, "", linkTo(place));
  editor.end();
  stage.close();
  layers.reset([]);
  describeCase(one);
  stage.notice("Opening the slide…", "One in a bucket is copied to this machine first.");
  const facts = await ask("slide", mine).catch((error) => ({ problem: error.message }));
  if (open !== mine) return;
  await showSlide(facts, place);
  if (open === mine && list.hasMaps && !["empty", "failed"].includes(facts.status)) await showMaps(facts, place);
}

function describeCase(one) {
  caseList.mark(one);
  document.title = `${one.id} · pulmo`;
  byId("panel").style.visibility = "";
  byId("case").textContent = one.id;
  const facts = Object.entries(one.values).filter(([, text]) => text !== "");
  byId("facts").replaceChildren(
    ...facts.flatMap(([column, text]) => [element("dt", {}, titleOf(column)), element("dd", {}, shown(column, text))]),
  );
  byId("note").value = one.note;
  byId("places").replaceChildren();
  byId("correct").disabled = byId("picture").disabled = true;
  for (const id of ["warning", "caption", "mask-state", "note-state"]) tell(id, "");
  offerSlides(one.slides, one.slides.indexOf(open.slide), (index) => openCase(one, one.slides[index]));
}

async function showSlide(facts, place) {
  if (facts.problem) return stage.notice("This slide cannot be shown", `${open.slide}: ${facts.problem}.`);
  const query = { list: open.list, slide: open.slide };
  const lead = { empty: "No tiles were taken from this slide", failed: "This slide failed" }[facts.status];
  tell("warning", facts.reason && `${lead ?? "Note"}: ${facts.reason}.`);
  byId("correct").disabled = byId("picture").disabled = false;
  layers.reset(["tissue", "ink"]);
  await stage.open(facts, (level, column, row) => address(`tiles/${level}/${column}/${row}.jpg`, query), place);
}

async function showMaps(facts, place) {
  const mine = open;
  tell("caption", "Making the map…");
  const maps = await ask("maps", mine).catch((error) => ({ caption: `There is no map: ${error.message}` }));
  if (open !== mine) return;
  tell("caption", maps.caption);
  if (!maps.layers) return;
  byId("caption").append(" Attention is what the model weighed, and not a map of disease.");
  const { attention, foci } = maps.layers;
  if (facts.problem) {
    tell("warning", `The map is on white, without the slide: ${facts.problem}.`);
    byId("picture").disabled = false;
    await stage.open({ bounds: attention.box, mpp: maps.mpp }, null, place);
    if (open !== mine) return;
  }
  const tiles = attention.places.map(({ box, score }) => {
    const src = address(`square/${box[0]}/${box[1]}/${box[2]}.jpg`, mine);
    return placeLink(box, ...(facts.problem ? [] : [element("img", { src, alt: "" })]), score.toFixed(2));
  });
  const sizes = (foci?.places ?? []).map(({ box, mm }, index) =>
    placeLink(box, mm ? `${mm.toFixed(2)} mm` : `${index + 1}`),
  );
  byId("places").replaceChildren(element("h2", {}, "Top tiles"), element("div", { className: "tiles" }, ...tiles));
  if (sizes.length)
    byId("places").append(element("h2", {}, "Largest foci"), element("div", { className: "row" }, ...sizes));
  await layers.add(maps.layers);
}

function placeLink([x, y, width, height], ...children) {
  const place = { x: Math.round(x + width / 2), y: Math.round(y + height / 2), width: 3 * Math.max(width, height) };
  return element("a", { href: linkTo(place) }, ...children);
}

function fetchMasks() {
  const mine = open;
  const fetchOnce = async () => {
    tell("mask-state", "Finding tissue…");
    const reply = await ask("masks", mine).catch((error) => ({ problem: `No tissue can be shown: ${error.message}` }));
    if (open !== mine) return;
    await layers.add(reply.layers ?? {});
    tell("mask-state", reply.problem);
  };
  masks ??= fetchOnce();
  return masks;
}

async function correctTissue() {
  layers.settings.tissue.isOn = true;
  layers.areHidden = false;
  await fetchMasks();
  layers.refresh();
  if (layers.loaded.tissue && byId("editor").hidden) editor.begin(layers.loaded.tissue);
}

async function saveMask(png) {
  try {
    const { path, needsFlag } = await ask("mask", open, { png });
    tell(
      "mask-state",
      `Saved as ${path}. ${needsFlag ? "Give that folder to extract as --masks." : "The next extract uses it."}`,
    );
    return true;
  } catch (error) {
    tell("mask-state", `Not saved: ${error.message}`);
    return false;
  }
}

/** Save the note if it has changed, and say whether all is stored. */
async function saveNote() {
  clearTimeout(noteTimer);
  const [pending, one] = [unsavedNote, caseList.chosen];
  if (pending === null) return true;
  try {
    const { path } = await ask("note", open, { note: pending });
    if (unsavedNote === pending) unsavedNote = null;
    one.note = pending;
    caseList.refresh();
    tell("note-state", `Saved in ${path}.`);
    return true;
  } catch (error) {
    tell("note-state", `Not saved: ${error.message}`);
    return false;
  }
}

function onKey(event) {
  if (isTyping(event)) return;
  const key = event.key.toLowerCase();
  if (key === "n" || key === "p") caseList.step(key === "n" ? 1 : -1);
  if (key === "l") {
    layers.areHidden = !layers.areHidden;
    stage.redraw();
  }
}

stage.onMove = () => stage.slide && history.replaceState(null, "", linkTo(stage.place()));
byId("title").textContent = folder.title;
byId("lists").hidden = folder.lists.length < 2;
byId("lists").append(...folder.lists.map((name) => new Option(name || folder.title, name)));
byId("lists").onchange = () => {
  location.hash = new URLSearchParams({ list: byId("lists").value });
};
byId("correct").onclick = correctTissue;
byId("picture").onclick = () => stage.savePicture(open.slide);
byId("note").oninput = () => {
  unsavedNote = byId("note").value;
  tell("note-state", "Saving…");
  clearTimeout(noteTimer);
  noteTimer = setTimeout(saveNote, 500);
};
document.addEventListener("keydown", onKey);
addEventListener("hashchange", followAddress);
addEventListener("beforeunload", (event) => {
  if (editor.hasChanges || unsavedNote !== null) event.preventDefault();
});
showReport(folder.report);
if (folder.lists.length) followAddress();
else stage.notice("This folder has no slides or predictions", "Its report is linked at the top left.");
