// Correcting the tissue layer with a brush.

import { byId } from "./page.js";

const UNDO_STEPS = 20;

export class MaskEditor {
  #layer = null;
  #original = null;
  #earlier = [];
  #last = null;
  hasChanges = false;

  /** `save` takes the drawing as a PNG in base64, and says whether it was stored. */
  constructor(stage, save) {
    this.stage = stage;
    stage.viewer.addHandler("canvas-press", (event) => {
      if (!this.#paints(event)) return;
      this.#earlier = [...this.#earlier.slice(1 - UNDO_STEPS), this.#pixels()];
      this.#last = null;
      this.#paint(event.position);
    });
    stage.viewer.addHandler("canvas-drag", (event) => {
      if (this.#paints(event)) this.#paint(event.position);
    });
    for (const name of ["canvas-drag-end", "canvas-double-click"]) {
      stage.viewer.addHandler(name, (event) => this.#paints(event));
    }
    byId("brush").oninput = () => this.#showBrush();
    byId("undo").onclick = () => this.#restore(this.#earlier.pop());
    byId("discard").onclick = () => {
      this.#restore(this.#original);
      this.end();
    };
    byId("save-mask").onclick = async () => {
      if (await save(this.#layer.canvas.toDataURL().split(",")[1])) this.end();
    };
  }

  begin(layer) {
    this.#layer = layer;
    this.#original = this.#pixels();
    byId("editor").hidden = false;
    this.#showBrush();
  }

  end() {
    this.#layer = null;
    this.#earlier = [];
    this.hasChanges = false;
    byId("editor").hidden = true;
    byId("slide").style.cursor = "";
  }

  /** Whether an event belongs to the brush. If so, it does not move the slide. */
  #paints(event) {
    const paints = Boolean(this.#layer) && !event.originalEvent.shiftKey;
    if (paints) event.preventDefaultAction = true;
    return paints;
  }

  #showBrush() {
    const size = byId("brush").valueAsNumber;
    const circle = `<circle cx="${size / 2}" cy="${size / 2}" r="${size / 2 - 1}" fill="none" stroke="black"/>`;
    const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="${size}" height="${size}">${circle}</svg>`;
    byId("slide").style.cursor =
      `url("data:image/svg+xml,${encodeURIComponent(svg)}") ${size / 2} ${size / 2}, crosshair`;
  }

  #pixels() {
    const { canvas } = this.#layer;
    return canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  }

  #restore(pixels) {
    if (pixels) this.#layer.canvas.getContext("2d").putImageData(pixels, 0, 0);
    this.stage.redraw();
  }

  #paint(position) {
    const { canvas, box, colour } = this.#layer;
    const view = this.stage.view();
    const point = [
      ((view.x + position.x / view.scale) * canvas.width) / box[2],
      ((view.y + position.y / view.scale) * canvas.height) / box[3],
    ];
    const context = Object.assign(canvas.getContext("2d"), {
      globalCompositeOperation: byId("erase").checked ? "destination-out" : "source-over",
      strokeStyle: `rgb(${colour.join(" ")})`,
      lineCap: "round",
      lineWidth: Math.max(((byId("brush").valueAsNumber / view.scale) * canvas.width) / box[2], 1.5),
    });
    context.beginPath();
    context.moveTo(...(this.#last ?? [point[0] + 0.01, point[1]]));
    context.lineTo(...point);
    context.stroke();
    this.#last = point;
    this.hasChanges = true;
    this.stage.redraw();
  }
}
