// The live mirror: the camera, and the line on which its frames are dressed.

import { byId, element } from "./elements.js";
import { Fault } from "./server.js";

const [LONGEST_SIDE, QUALITY] = [960, 0.8];
const MOST_UNANSWERED = 2; // One is dressed while the next travels. More would only queue.
const LARGEST_GARMENT_BYTES = 5_900_000; // as base64, just under the server's limit for a message
const [SILENT_MS, GIVING_UP_MS, LONGEST_PAUSE_MS] = [15_000, 60_000, 4000];

const FACE = "Face the camera.";
const HINTS = {
  no_person: "Step into view, and face the camera.",
  torso_cut_off: "Step back, so that your shoulders and hips show.",
  person_too_small: "Come closer.",
  several_people: "One person at a time, please.",
  person_unclear: "Stand alone, and face the camera.",
  not_upright: "Stand upright.",
  side_view: FACE,
  back_view: FACE,
};
const CAMERA_FAULTS = {
  NotAllowedError: "camera_refused",
  SecurityError: "camera_refused",
  NotFoundError: "camera_missing",
  OverconstrainedError: "camera_missing",
};

const [video, reflection] = [byId("video"), byId("reflection")];

export class Live {
  hint = "Starting the camera…";
  /** The frame on show: its `blob` and `garmentId`. */
  frame;
  #listener;
  #camera;
  #garment; // what the shopper wants
  #worn; // what the server last took
  #line;
  #timer;
  #isStopped = false;
  #failures = 0;
  #heardAt;
  #canvas = element("canvas");

  /** `listener` has `changed()`, `refused(fault, worn)` for a garment, and `failed(fault)` for the end. */
  constructor(listener) {
    this.#listener = listener;
    this.#start().catch((fault) => this.#fail(fault));
  }

  get hasCamera() {
    return Boolean(this.#camera);
  }

  /** Change to a catalogue's id or a File. Until there is one, no frame leaves the browser. */
  wear(garment) {
    if (garment.size > LARGEST_GARMENT_BYTES) return this.#listener.refused(new Fault("upload_too_large"), this.#garment);
    this.#garment = garment;
    if (this.#line) this.#sendGarment(this.#line);
    else this.#connect();
  }

  stop() {
    this.#isStopped = true;
    this.#hangUp();
    for (const track of this.#camera?.getTracks() ?? []) track.stop();
    if (this.#camera) video.srcObject = null;
    reflection.width = 0;
  }

  async #start() {
    if (!isSecureContext) throw new Fault("no_https");
    if (!navigator.mediaDevices) throw new Fault("camera_missing");
    const camera = await navigator.mediaDevices
      .getUserMedia({ video: { facingMode: "user", width: 640, height: 480, resizeMode: "none" } }) // uncropped
      .catch((error) => Promise.reject(new Fault(CAMERA_FAULTS[error.name] ?? "camera_failed")));
    if (this.#isStopped) return camera.getTracks().forEach((track) => track.stop());
    camera.getVideoTracks()[0].addEventListener("ended", () => this.#fail(new Fault("camera_failed")));
    video.srcObject = this.#camera = camera;
    this.#tell("");
    await video.play().catch(() => Promise.reject(new Fault("camera_failed")));
    this.#connect();
    const capture = () => {
      if (this.#isStopped) return;
      video.requestVideoFrameCallback(capture);
      this.#sendFrame(this.#line);
    };
    capture();
  }

  #connect() {
    if (this.#isStopped || this.#line || !this.#camera || !this.#garment) return;
    this.#hangUp();
    const address = new URL("mirror", location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const socket = Object.assign(new WebSocket(address), { binaryType: "arraybuffer" });
    const line = (this.#line = { socket, changes: [], sent: 0, answered: 0, shown: 0, movedAt: performance.now() });
    this.#heardAt ??= line.movedAt;
    if (!this.#failures) this.#tell("Connecting…");
    socket.onopen = () => this.#sendGarment(line);
    socket.onclose = () => this.#reconnect(line);
    socket.onmessage = ({ data }) => {
      this.#heardAt = line.movedAt = performance.now();
      if (typeof data === "string") this.#hear(line, JSON.parse(data));
      else this.#show(line, new Uint8Array(data)).catch(() => {});
    };
    // A line can die without closing.
    this.#timer = setInterval(() => {
      if (socket.bufferedAmount < line.waiting) line.movedAt = performance.now();
      line.waiting = socket.bufferedAmount;
      if (performance.now() - line.movedAt > SILENT_MS) this.#reconnect(line);
    }, 1000);
  }

  #reconnect({ isBusy }) {
    this.#hangUp();
    if (performance.now() - this.#heardAt > GIVING_UP_MS) return this.#fail(new Fault("no_answer"));
    this.#tell(isBusy ? "All mirrors are busy. Waiting for a free one…" : "Reconnecting…");
    const pause = Math.min(250 * 2 ** this.#failures++, LONGEST_PAUSE_MS);
    this.#timer = setTimeout(() => this.#connect(), pause * (0.5 + Math.random() / 2));
  }

  #hangUp() {
    clearTimeout(this.#timer);
    if (this.#line) Object.assign(this.#line.socket, { onopen: null, onclose: null, onmessage: null }).close();
    this.#line = this.frame = undefined;
  }

  async #sendGarment({ socket, changes }) {
    const garment = this.#garment;
    const message = garment instanceof File ? { garment: await base64(garment) } : { garment_id: garment };
    if (garment !== this.#garment || socket.readyState !== WebSocket.OPEN) return;
    socket.send(JSON.stringify(message));
    changes.push(garment);
  }

  async #sendFrame(line) {
    if (!line?.hasGarment || line.isEncoding || line.sent - line.answered >= MOST_UNANSWERED || !video.videoWidth) return;
    const zoom = Math.min(1, LONGEST_SIDE / Math.max(video.videoWidth, video.videoHeight));
    const [width, height] = [video.videoWidth, video.videoHeight].map((side) => Math.round(side * zoom));
    // Flipped before it is dressed, so that a print reads the right way round.
    const context = Object.assign(this.#canvas, { width, height }).getContext("2d");
    context.scale(-1, 1);
    context.drawImage(video, -width, 0, width, height);
    line.isEncoding = true;
    const jpeg = await new Promise((resolve) => this.#canvas.toBlob(resolve, "image/jpeg", QUALITY));
    line.isEncoding = false;
    if (!jpeg || line !== this.#line) return;
    line.socket.send(jpeg);
    line.sent++;
  }

  #hear(line, { code, frame, change }) {
    if (frame) line.answered = Math.max(line.answered, frame);
    else if (change && !code) [line.hasGarment, this.#worn] = [true, line.changes[change - 1]];
    else if (change === line.changes.length) this.#goBack(line, new Fault(code));
    else if (code === "no_mirror") this.#fail(new Fault(code));
    else line.isBusy = code === "busy";
  }

  #goBack(line, fault) {
    if (!line.hasGarment) {
      this.#hangUp();
      this.#worn = this.#heardAt = undefined;
      this.hint = "";
    }
    this.#garment = this.#worn;
    this.#listener.refused(fault, this.#worn);
  }

  async #show(line, message) {
    const end = message.indexOf(10);
    const { frame, garment_id: garmentId, problem } = JSON.parse(new TextDecoder().decode(message.subarray(0, end)));
    line.answered = Math.max(line.answered, frame);
    const blob = new Blob([message.subarray(end + 1)], { type: "image/jpeg" });
    const picture = await createImageBitmap(blob);
    if (line === this.#line && frame > line.shown) {
      [line.shown, this.#failures] = [frame, 0];
      const { width, height } = picture;
      Object.assign(reflection, { width, height }).getContext("2d").drawImage(picture, 0, 0);
      this.frame = { blob, garmentId };
      this.#tell(problem ? (HINTS[problem.code] ?? "Step back a little, and face the camera.") : "");
    }
    picture.close();
  }

  #tell(hint) {
    this.hint = hint;
    this.#listener.changed();
  }

  #fail(fault) {
    if (!this.#isStopped) this.#listener.failed(fault);
  }
}

function base64(file) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1]) });
    reader.readAsDataURL(file);
  });
}
