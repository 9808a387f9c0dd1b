// A window on a large drawing. It scrolls like any page, and also zooms and follows a dragging mouse.

import { h } from "../lib/dom.js";

const MARGIN = 24;
const SCALES = { least: 0.02, readable: 0.7, most: 2 };
const ZOOM_STEP = 1.3;
const DRAG_PIXELS = 4;

export class Viewport {
  #scale = 1;

  /** `onView` gets the top and the height of the visible part, as fractions of the drawing's height. */
  constructor(picture, [width, height], onView) {
    this.picture = picture;
    this.width = width + 2 * MARGIN;
    this.height = height + 2 * MARGIN;
    this.onView = onView;
    picture.setAttribute("viewBox", `${-MARGIN} ${-MARGIN} ${this.width} ${this.height}`);
    this.element = h("div", { class: "viewport", tabindex: 0, onscroll: () => this.#report() }, picture);
    this.element.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    this.element.addEventListener("pointerdown", (event) => this.#drag(event));
    this.#setScale(1);
  }

  zoomIn() {
    this.#zoom(ZOOM_STEP);
  }

  zoomOut() {
    this.#zoom(1 / ZOOM_STEP);
  }

  fitWidth(least = SCALES.least) {
    this.#zoom(Math.max(least, Math.min(1, this.element.clientWidth / this.width)) / this.#scale);
  }

  /** The first view: as wide as can be read, around `point`. */
  start(point) {
    this.fitWidth(SCALES.readable);
    this.centreOn(point);
  }

  centreOn([x, y]) {
    const { clientWidth, clientHeight } = this.element;
    this.element.scrollTo((x + MARGIN) * this.#scale - clientWidth / 2, (y + MARGIN) * this.#scale - clientHeight / 2);
  }

  shows(element) {
    const inner = element.getBoundingClientRect();
    const outer = this.element.getBoundingClientRect();
    return inner.top >= outer.top && inner.bottom <= outer.bottom && inner.left >= outer.left && inner.right <= outer.right;
  }

  #setScale(scale) {
    this.#scale = Math.min(Math.max(scale, SCALES.least), SCALES.most);
    this.picture.setAttribute("width", this.width * this.#scale);
    this.picture.setAttribute("height", this.height * this.#scale);
  }

  /** The point at `clientX` and `clientY`, or else the middle, stays where it is. */
  #zoom(factor, { clientX, clientY } = {}) {
    const frame = this.element.getBoundingClientRect();
    const fixed = new DOMPoint(clientX ?? frame.x + frame.width / 2, clientY ?? frame.y + frame.height / 2);
    const drawn = fixed.matrixTransform(this.picture.getScreenCTM().inverse());
    this.#setScale(this.#scale * factor);
    const moved = drawn.matrixTransform(this.picture.getScreenCTM());
    this.element.scrollBy(moved.x - fixed.x, moved.y - fixed.y);
    this.#report();
  }

  #report() {
    const { scrollTop, clientHeight, scrollHeight } = this.element;
    this.onView(scrollTop / scrollHeight, clientHeight / scrollHeight);
  }

  #onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad arrives with ctrlKey too
    event.preventDefault();
    this.#zoom(ZOOM_STEP ** Math.max(-1, Math.min(1, -event.deltaY / 50)), event);
  }

  #drag(first) {
    if (first.pointerType !== "mouse" || !this.picture.contains(first.target)) return;
    const { element } = this;
    const { scrollLeft, scrollTop } = element;
    element.onpointermove = (event) => {
      const [dx, dy] = [event.x - first.x, event.y - first.y];
      if (!event.buttons) element.onpointermove = null;
      else if (Math.hypot(dx, dy) > DRAG_PIXELS) {
        element.setPointerCapture(event.pointerId); // which also keeps the release from being a click on a node
        element.scrollTo(scrollLeft - dx, scrollTop - dy);
      }
    };
  }
}
