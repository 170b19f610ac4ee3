// Rendering any scenario's map and scene on a canvas, through a camera that the user can pan and zoom.

/** The colour of each kind of vehicle that is highlighted, in rising priority for the camera to follow. */
export const HIGHLIGHT_COLORS = { av: "#2f6bff", ems: "#c026d3" };

const LANE_COLORS = { road: "#454d5e", junction: "#454d5e", footway: "#cfd4dc", cycleway: "#b98b7d", rail: "#8d7b68" };
const LINK_STATE_COLORS = { g: "#19c463", y: "#ffc21a", u: "#ffc21a", r: "#ff3b30", s: "#ff3b30" };
const COLORS = { background: "#e9eee7", zone: "#fff", zoneBorder: "#c3c8d1", overloadedZone: "#f5a9a3", arrived: "#566074", signalOff: "#9aa3b2" };
const SPEED_COLOR_STOPS = [[215, 53, 43], [242, 177, 52], [47, 168, 102]];
const FREE_FLOW_SPEED_MPS = 10;
const PAN_PIXELS_BY_KEY = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] };
const ZOOM_FACTOR_BY_KEY = { "+": 1.4, "=": 1.4, "-": 1 / 1.4 };

const SPEED_COLORS = Array.from({ length: 21 }, (_, index) => {
  const stopIndex = Math.min(1, Math.floor(index / 10));
  const [from, to, fraction] = [SPEED_COLOR_STOPS[stopIndex], SPEED_COLOR_STOPS[stopIndex + 1], index / 10 - stopIndex];
  return `rgb(${from.map((value, channel) => Math.round(value + fraction * (to[channel] - value)))})`;
});

/** A viewport: its centre `x`, `y` in metres, and a `zoom` that is 1 when all of `bounds` is visible. */
export class Camera {
  bounds = { x: 0, y: 0, width: 1, height: 1 };
  x = 0;
  y = 0;
  zoom = 1;

  /** Set `bounds` to the extent of the lanes and zones of `map`, with a margin, and show all of it. */
  fitToMap(map) {
    const [min, max] = [[Infinity, Infinity], [-Infinity, -Infinity]];
    for (const point of [...map.lanes, ...map.zones].flatMap(({ shape }) => shape)) {
      for (const axis of [0, 1]) {
        min[axis] = Math.min(min[axis], point[axis]);
        max[axis] = Math.max(max[axis], point[axis]);
      }
    }
    if (min[0] > max[0]) return;
    const [width, height] = [max[0] - min[0], max[1] - min[1]];
    const margin = 0.08 * Math.max(width, height, 1);
    const [x, y] = [min[0] + width / 2, min[1] + height / 2];
    this.bounds = { x, y, width: width + margin, height: height + margin };
    this.#resetViewport();
  }

  #resetViewport() {
    Object.assign(this, { x: this.bounds.x, y: this.bounds.y, zoom: 1 });
  }

  /** Return the scale on `canvas`, in CSS pixels per metre. */
  getScale(canvas) {
    const { width, height } = this.bounds;
    return this.zoom * Math.min(canvas.clientWidth / width, canvas.clientHeight / height);
  }

  /** Make pointer, wheel and keyboard events on `canvas` move the camera. */
  attachControls(canvas) {
    const panBy = (deltaX, deltaY) => {
      this.x -= deltaX / this.getScale(canvas);
      this.y += deltaY / this.getScale(canvas);
    };
    const zoomBy = (factor, offsetX = 0, offsetY = 0) => {
      panBy(-offsetX, -offsetY); // Keeps the point under the pointer fixed.
      this.zoom = Math.min(500, Math.max(0.5, this.zoom * factor));
      panBy(offsetX, offsetY);
    };
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => event.buttons && panBy(event.movementX, event.movementY);
    canvas.onwheel = (event) => {
      event.preventDefault();
      zoomBy(Math.exp(-event.deltaY / 400), event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2);
    };
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in PAN_PIXELS_BY_KEY) panBy(...PAN_PIXELS_BY_KEY[event.key]);
      else if (event.key in ZOOM_FACTOR_BY_KEY) zoomBy(ZOOM_FACTOR_BY_KEY[event.key]);
      else if (event.key === "0") this.#resetViewport();
      else return;
      event.preventDefault();
    });
  }
}

/** Draws the scenes of one episode. The static map is cached offscreen until the viewport changes. */
export class SceneRenderer {
  #mapLayer = document.createElement("canvas");
  #mapLayerKey = "";

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {object} map The response of `GET /v1/envs/{id}/map`.
   */
  constructor(canvas, map) {
    this.canvas = canvas;
    // The signal heads of one lane's movements share its stop line.
    this.stopLines = [...Map.groupBy(map.signal_heads, (head) => `${head.at}`).values()];
    this.junctions = map.junctions.map((outline) => addPolyline(new Path2D(), outline));
    this.zones = map.zones.map((zone) => ({ ...zone, path: addPolyline(new Path2D(), [...zone.shape, zone.shape[0]]) }));
    this.lanesByStyle = new Map();
    for (const { kind, width, shape } of map.lanes) {
      const style = `${kind} ${width}`;
      if (!this.lanesByStyle.has(style)) this.lanesByStyle.set(style, { kind, width, path: new Path2D() });
      addPolyline(this.lanesByStyle.get(style).path, shape);
    }
  }

  /**
   * Draw the map, and the signals and vehicles of `scene`.
   * @param {object} scene
   * @param {{x: number, y: number}} center In metres.
   * @param {number} scale In CSS pixels per metre.
   */
  drawScene(scene, center, scale) {
    const { canvas } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((cssPixels) => Math.round(cssPixels * devicePixelRatio));
    if (!width || !height) return;
    const [deviceScale, metersPerPixel] = [scale * devicePixelRatio, 1 / scale];
    const transform = [deviceScale, 0, 0, -deviceScale, width / 2 - center.x * deviceScale, height / 2 + center.y * deviceScale];
    const mapLayerKey = `${width} ${height} ${transform}`;
    if (mapLayerKey !== this.#mapLayerKey) {
      for (const layer of [canvas, this.#mapLayer]) Object.assign(layer, { width, height });
      this.#drawMap(transform, metersPerPixel);
      this.#mapLayerKey = mapLayerKey;
    }
    const context = canvas.getContext("2d");
    context.resetTransform();
    context.drawImage(this.#mapLayer, 0, 0);
    context.setTransform(...transform);
    context.fillStyle = COLORS.overloadedZone;
    for (const zone of this.zones) {
      if (scene.zone_loads[zone.id] > (zone.capacity ?? Infinity)) context.fill(zone.path);
    }
    this.#drawSignals(context, scene.signals, metersPerPixel);
    for (const vehicle of scene.vehicles) drawVehicle(context, vehicle, metersPerPixel);
  }

  #drawMap(transform, metersPerPixel) {
    const context = this.#mapLayer.getContext("2d");
    context.fillStyle = COLORS.background;
    context.fillRect(0, 0, this.#mapLayer.width, this.#mapLayer.height);
    context.setTransform(...transform);
    Object.assign(context, { fillStyle: COLORS.zone, strokeStyle: COLORS.zoneBorder, lineWidth: metersPerPixel, lineJoin: "round", lineCap: "round" });
    for (const { path } of this.zones) {
      context.fill(path);
      context.stroke(path);
    }
    context.fillStyle = LANE_COLORS.junction;
    for (const outline of this.junctions) context.fill(outline);
    for (const { kind, width, path } of this.lanesByStyle.values()) {
      // Road lanes are drawn slightly narrow, so that the gaps appear as lane markings.
      const strokeWidth = kind === "road" ? width - 0.12 : width;
      Object.assign(context, { strokeStyle: LANE_COLORS[kind] ?? LANE_COLORS.road, lineWidth: Math.max(strokeWidth, metersPerPixel) });
      context.stroke(path);
    }
  }

  #drawSignals(context, linkStates, metersPerPixel) {
    for (const heads of this.stopLines) {
      const width = Math.max(3, 2 * metersPerPixel) / heads.length;
      drawAtPose(context, ...heads[0].at, heads[0].angle, () => {
        heads.forEach(({ signal, index: linkIndex }, headIndex) => {
          context.fillStyle = LINK_STATE_COLORS[linkStates[signal]?.[linkIndex]?.toLowerCase()] ?? COLORS.signalOff;
          context.fillRect(width * (heads.length / 2 - headIndex - 1), 0, width, Math.max(0.9, 2.5 * metersPerPixel));
        });
      });
    }
  }
}

function addPolyline(path, points) {
  points.forEach(([x, y], index) => (index ? path.lineTo(x, y) : path.moveTo(x, y)));
  return path;
}

/** Call `drawShape` with the origin at `x`, `y`, and the y axis at `angleDeg` clockwise from north. */
function drawAtPose(context, x, y, angleDeg, drawShape) {
  context.save();
  context.translate(x, y);
  context.rotate((-angleDeg * Math.PI) / 180);
  drawShape();
  context.restore();
}

/** Draw a vehicle behind its front position, enlarged if necessary so that it stays visible. */
function drawVehicle(context, { kind, x, y, angle, speed, length: lengthM }, metersPerPixel) {
  const highlightColor = HIGHLIGHT_COLORS[kind];
  const length = Math.max(lengthM, (highlightColor ? 8 : 4) * metersPerPixel);
  const width = Math.max(Math.min(1.9, lengthM * 0.6), (highlightColor ? 5 : 2.5) * metersPerPixel);
  const speedColor = SPEED_COLORS[Math.round(20 * Math.min(1, Math.abs(speed) / FREE_FLOW_SPEED_MPS))];
  context.fillStyle = highlightColor ?? (kind === "arrived" ? COLORS.arrived : speedColor);
  drawAtPose(context, x, y, angle, () => {
    if (!highlightColor && length < 8 * metersPerPixel) return context.fillRect(-width / 2, -length, width, length);
    context.beginPath();
    context.roundRect(-width / 2, -length, width, length, kind === "arrived" ? width / 2 : width / 4);
    context.fill();
    if (highlightColor) Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5 * metersPerPixel }).stroke();
  });
}
