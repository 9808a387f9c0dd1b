// A window on a large drawing. It scrolls like any page, and also zooms and follows a dragging mouse.

import { h } from "../lib/dom.js";

const MARGIN = 24;
const SCALES = { least: 0.02, readable: 0.75, first: 0.9, most: 2 };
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
    this.element = h(
      "div",
      { class: "viewport", tabindex: 0, onscroll: () => this.#report() },
      h("div", {}, picture),
    );
    this.element.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    this.element.addEventListener("pointerdown", (event) => this.#drag(event));
    this.#setScale(SCALES.first);
  }

  zoomIn() {
    this.#zoom(ZOOM_STEP);
  }

  zoomOut() {
    this.#zoom(1 / ZOOM_STEP);
  }

  fitWidth() {
    const { element } = this;
    this.#zoom(Math.min(1, element.clientWidth / this.width) / this.#scale);
    element.scrollLeft = (element.scrollWidth - element.clientWidth) / 2;
  }

  /** The first view: the whole width if that can be read, and otherwise the part around `point`. */
  start(point) {
    this.centreOn(point);
    if (this.width * SCALES.readable <= this.element.clientWidth) this.fitWidth();
    this.#report();
  }

  centreOn([x, y]) {
    this.#move(new DOMPoint(x, y), this.#middle());
  }

  shows(element) {
    const inner = element.getBoundingClientRect();
    const outer = this.element.getBoundingClientRect();
    return (
      inner.top >= outer.top &&
      inner.bottom <= outer.bottom &&
      inner.left >= outer.left &&
      inner.right <= outer.right
    );
  }

  #setScale(scale) {
    this.#scale = Math.min(Math.max(scale, SCALES.least), SCALES.most);
    this.picture.setAttribute("width", this.width * this.#scale);
    this.picture.setAttribute("height", this.height * this.#scale);
  }

  #middle() {
    const { x, y, width, height } = this.element.getBoundingClientRect();
    return new DOMPoint(x + width / 2, y + height / 2);
  }

  /** Scrolls a point of the drawing to a point of the screen. */
  #move(drawn, wanted) {
    const now = drawn.matrixTransform(this.picture.getScreenCTM());
    this.element.scrollBy(now.x - wanted.x, now.y - wanted.y);
  }

  /** What is at the screen's point `fixed` stays there. */
  #zoom(factor, fixed = this.#middle()) {
    const drawn = fixed.matrixTransform(this.picture.getScreenCTM().inverse());
    this.#setScale(this.#scale * factor);
    this.#move(drawn, fixed);
    this.#report();
  }

  #report() {
    const { scrollTop, clientHeight, scrollHeight } = this.element;
    this.onView(scrollTop / scrollHeight, clientHeight / scrollHeight);
  }

  #onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad arrives with ctrlKey too
    event.preventDefault();
    this.#zoom(ZOOM_STEP ** Math.max(-1, Math.min(1, -event.deltaY / 50)), new DOMPoint(event.x, event.y));
  }

  #drag(first) {
    const { element } = this;
    element.onpointermove = null;
    if (first.pointerType !== "mouse" || first.target === element) return; // that is a scroll bar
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
