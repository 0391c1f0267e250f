// The layers over a slide: their switches, opacity and legend, and how each is drawn.

import { byId, element } from "./page.js";

const rgb = (colour) => `rgb(${colour.join(" ")})`;

/** Turn a layer from the server into one that can be drawn. Its picture is a canvas, so that it can be painted on. */
async function prepared(layer) {
  if (!layer.image) return layer;
  const image = element("img", { src: layer.image });
  await image.decode();
  const canvas = element("canvas", { width: image.naturalWidth, height: image.naturalHeight });
  canvas.getContext("2d", { willReadFrequently: true }).drawImage(image, 0, 0);
  return { ...layer, canvas };
}

/** Draw the pixels that are in view. A whole picture, enlarged thousands of times, would be placed inexactly. */
function drawPicture(context, { canvas, box: [x, y, width, height] }, view) {
  const [stepX, stepY] = [width / canvas.width, height / canvas.height];
  const left = Math.max(Math.floor((view.x - x) / stepX), 0);
  const top = Math.max(Math.floor((view.y - y) / stepY), 0);
  const across = Math.min(Math.ceil((view.x + view.width - x) / stepX), canvas.width) - left;
  const down = Math.min(Math.ceil((view.y + view.height - y) / stepY), canvas.height) - top;
  if (across <= 0 || down <= 0) return;
  const target = [x + left * stepX - view.x, y + top * stepY - view.y, across * stepX, down * stepY];
  context.imageSmoothingEnabled = stepX * view.scale < 1;
  context.drawImage(canvas, left, top, across, down, ...target.map((length) => length * view.scale));
}

function drawOutlines(context, { rings, colour }, view) {
  context.beginPath();
  for (const ring of rings) {
    for (const [index, [x, y]] of ring.entries()) {
      context[index ? "lineTo" : "moveTo"]((x - view.x) * view.scale, (y - view.y) * view.scale);
    }
  }
  for (const [lineWidth, strokeStyle] of [
    [4, "white"],
    [2, rgb(colour)],
  ]) {
    Object.assign(context, { lineWidth, strokeStyle }).stroke();
  }
}

export class Layers {
  /** What the user has chosen. It is kept from one case to the next. */
  settings = {
    tissue: { title: "Tissue", isOn: false, opacity: 0.4 },
    ink: { title: "Ink", isOn: false, opacity: 0.7 },
    attention: { title: "Attention", isOn: true, opacity: 0.4 },
    foci: { title: "Foci", isOn: true, opacity: 1 },
  };
  areHidden = false;
  /** The open slide's layers, by name. */
  loaded = {};
  #offered = [];

  /** `fetchMasks` is called when tissue or ink is first wanted, since finding them takes a moment. */
  constructor(stage, fetchMasks) {
    this.stage = stage;
    this.fetchMasks = fetchMasks;
    stage.onDraw = (context, view) => this.#draw(context, view);
  }

  /** Begin a slide, for which these layers can be had on request. */
  reset(offered) {
    this.loaded = {};
    this.#offered = offered;
    this.refresh();
    if (offered.some((name) => this.settings[name].isOn)) this.fetchMasks();
  }

  async add(layers) {
    const ofThisSlide = this.loaded;
    for (const [name, layer] of Object.entries(layers)) ofThisSlide[name] = await prepared(layer);
    this.refresh();
  }

  refresh() {
    const names = Object.keys(this.settings).filter((name) => name in this.loaded || this.#offered.includes(name));
    byId("layers").replaceChildren(...names.map((name) => this.#controls(name)));
    this.stage.redraw();
  }

  #controls(name) {
    const [setting, layer] = [this.settings[name], this.loaded[name]];
    const toggle = element("input", { type: "checkbox", id: `show-${name}`, checked: setting.isOn });
    const slider = element("input", { type: "range", min: 0, max: 1, step: 0.05, value: setting.opacity });
    slider.ariaLabel = `Opacity of ${name}`;
    toggle.oninput = slider.oninput = () => {
      Object.assign(setting, { isOn: toggle.checked, opacity: slider.valueAsNumber });
      this.areHidden = false;
      this.stage.redraw();
      if (setting.isOn && !layer) this.fetchMasks();
    };
    const swatch = layer?.colour
      ? [element("span", { className: "swatch", style: `background: ${rgb(layer.colour)}` })]
      : [];
    const row = element(
      "div",
      { className: "layer" },
      element("label", {}, toggle, " ", ...swatch, setting.title),
      slider,
    );
    if (layer?.scale) {
      const style = `background: linear-gradient(to right, ${layer.scale.map(rgb).join()})`;
      row.append(
        element("div", { className: "scale hint" }, "least", element("span", { className: "ramp", style }), "most"),
      );
    }
    return row;
  }

  #draw(context, view) {
    for (const [name, { isOn, opacity }] of Object.entries(this.settings)) {
      const layer = this.loaded[name];
      if (!layer || !isOn || this.areHidden) continue;
      context.globalAlpha = opacity;
      (layer.rings ? drawOutlines : drawPicture)(context, layer, view);
    }
  }
}
