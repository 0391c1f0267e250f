// A slide in deep zoom, with a navigator, a scale bar, keys, and a canvas for layers.
// Every place is in level-0 pixels, and a box is [x, y, width, height].

import { byId, element, isTyping } from "./page.js";

const OBJECTIVES = [2, 5, 10, 20, 40];
// An objective of power p shows about this many µm, over p, in a pixel.
const UM_AT_POWER_1 = 10;
const PAN_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function whiteTile() {
  const canvas = element("canvas", { width: 256, height: 256 });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, 256, 256);
  return canvas.toDataURL();
}

export class Stage {
  /** The open slide: its `bounds`, and its `mpp` if that is known. */
  slide = null;
  /** Called with a context and the view, to draw layers. */
  onDraw = () => {};
  onMove = () => {};
  /** Called when a slide's first pixels are on the screen. */
  onPicture = () => {};
  #awaitsPicture = false;

  constructor() {
    this.viewer = OpenSeadragon({
      element: byId("slide"),
      drawer: "canvas",
      showNavigationControl: false,
      showNavigator: true,
      navigatorAutoFade: false,
      navigatorBackground: "white",
      navigatorOpacity: 1,
      navigatorSizeRatio: 0.2,
      keyboardNavEnabled: false,
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
      animationTime: 0.35,
      zoomPerScroll: 1.4,
      maxZoomPixelRatio: 4 * devicePixelRatio,
      minZoomImageRatio: 0.5,
      minPixelRatio: 0.75,
      visibilityRatio: 0.2,
      preserveImageSizeOnResize: true,
      tileRetryMax: 20,
      tileRetryDelay: 1500,
    });
    this.overlay = element("canvas", { className: "overlay" });
    this.viewer.canvas.append(this.overlay);
    this.viewer.addHandler("update-viewport", () => this.redraw());
    this.viewer.addHandler("animation-finish", () => this.onMove());
    this.viewer.addHandler("tile-drawn", () => {
      if (!this.#awaitsPicture) return;
      this.#awaitsPicture = false;
      byId("stage").dataset.shown = "true";
      this.onPicture();
    });
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  /** Show a slide, at a place {x, y, width} or else whole. Without `tileAddress` it is plain white. */
  async open(slide, tileAddress, place) {
    this.close();
    const [, , width, height] = slide.bounds;
    const white = whiteTile();
    const getTileUrl = tileAddress ?? ((level, column, row) => `${white}#${level}/${column}/${row}`);
    const tileSize = slide.tile ?? 256;
    const minLevel = Math.min(Math.log2(tileSize), Math.ceil(Math.log2(Math.max(width, height))));
    const opened = new Promise((resolve) => this.viewer.addOnceHandler("open", resolve));
    this.slide = slide;
    this.viewer.open({ width, height, tileSize, minLevel, getTileUrl });
    await opened;
    if (this.slide !== slide) return;
    this.#awaitsPicture = true;
    if (place) this.goTo(place, true);
    const objectives = slide.mpp ? OBJECTIVES : [];
    byId("zooms").replaceChildren(
      element("button", { onclick: () => this.viewer.viewport.goHome() }, "Fit"),
      ...objectives.map((power) => element("button", { onclick: () => this.#magnify(power) }, `${power}×`)),
    );
  }

  close() {
    this.slide = null;
    this.#awaitsPicture = false;
    delete byId("stage").dataset.shown;
    this.viewer.close();
    byId("zooms").replaceChildren();
    this.redraw();
    this.notice();
  }

  /** Cover the slide with a message, or without one uncover it. */
  notice(title, text = "") {
    const box = byId("notice");
    box.hidden = !title;
    box.querySelector("h2").textContent = title ?? "";
    box.querySelector("p").textContent = text;
  }

  /** The box that is on the screen now, and the screen's pixels to each of level 0. */
  view() {
    const [left, top, unit] = this.slide.bounds;
    const seen = this.viewer.viewport.getBounds(true);
    const scale = this.viewer.viewport.getContainerSize().x / (seen.width * unit);
    return {
      x: left + seen.x * unit,
      y: top + seen.y * unit,
      width: seen.width * unit,
      height: seen.height * unit,
      scale,
    };
  }

  /** The middle and width of the view. */
  place() {
    const { x, y, width, height } = this.view();
    return { x: Math.round(x + width / 2), y: Math.round(y + height / 2), width: Math.round(width) };
  }

  goTo({ x, y, width }, atOnce = false) {
    const [left, top, unit] = this.slide.bounds;
    const middle = new OpenSeadragon.Point((x - left) / unit, (y - top) / unit);
    this.viewer.viewport.zoomTo(unit / width, null, atOnce).panTo(middle, atOnce);
  }

  #magnify(power) {
    const width = (this.viewer.viewport.getContainerSize().x * UM_AT_POWER_1) / power / this.slide.mpp;
    this.goTo({ ...this.place(), width });
  }

  #onKey(event) {
    if (!this.slide || !byId("notice").hidden || isTyping(event)) return;
    const viewport = this.viewer.viewport;
    const power = OBJECTIVES[Number(event.key) - 1];
    if (event.key in PAN_KEYS) {
      viewport.panBy(new OpenSeadragon.Point(...PAN_KEYS[event.key]).times(viewport.getBounds().width / 5));
    } else if ("+=-".includes(event.key)) {
      viewport.zoomBy(event.key === "-" ? 1 / 2 : 2);
    } else if (event.key === "0") {
      viewport.goHome();
    } else if (power && this.slide.mpp) {
      this.#magnify(power);
    } else {
      return;
    }
    viewport.applyConstraints();
    event.preventDefault();
  }

  redraw() {
    const size = this.viewer.viewport.getContainerSize();
    this.overlay.width = Math.round(size.x * devicePixelRatio);
    this.overlay.height = Math.round(size.y * devicePixelRatio);
    if (!this.slide) return;
    const context = this.overlay.getContext("2d");
    const view = this.view();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    this.onDraw(context, view);
    context.restore();
    this.#drawScaleBar(context, view.scale, size.y);
  }

  #drawScaleBar(context, scale, bottom) {
    const umPerPixel = this.slide.mpp / scale;
    const unit = 10 ** Math.floor(Math.log10(160 * umPerPixel));
    const um = unit * ([5, 2].find((factor) => factor * unit <= 160 * umPerPixel) ?? 1);
    const length = um >= 1000 ? `${um / 1000} mm` : `${um} µm`;
    const power = Number((UM_AT_POWER_1 / umPerPixel).toPrecision(2));
    const bar = this.slide.mpp ? um / umPerPixel : 0;
    context.fillStyle = "#ffffffdd";
    context.fillRect(8, bottom - 42, Math.max(bar, 110) + 16, 34);
    context.fillStyle = "black";
    context.fillRect(16, bottom - 18, bar, 4);
    context.font = "13px system-ui, sans-serif";
    context.fillText(this.slide.mpp ? `${length}   (${power}×)` : "Scale not known", 16, bottom - 24);
  }

  /** Download what is on the screen, with its layers and scale bar. */
  savePicture(name) {
    const { width, height } = this.overlay;
    const picture = element("canvas", { width, height });
    const context = picture.getContext("2d");
    context.fillStyle = "white";
    context.fillRect(0, 0, width, height);
    for (const canvas of [this.viewer.drawer.canvas, this.overlay]) context.drawImage(canvas, 0, 0, width, height);
    element("a", { href: picture.toDataURL(), download: `${name}.png` }).click();
  }
}

/** Offer a case's slides as buttons, if it has several. */
export function offerSlides(names, chosen, choose) {
  const buttons = names.map((name, index) =>
    element("button", { ariaPressed: String(index === chosen), onclick: () => choose(index) }, name),
  );
  byId("slides").replaceChildren(...(names.length > 1 ? buttons : []));
}
