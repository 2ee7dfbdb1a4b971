// Making a chosen file fit to send over a slow line.

import { element } from "./elements.js";
import { Fault } from "./server.js";

const QUALITY = 0.9;
const BYTES_PER_SQUARE_PIXEL = 0.2; // 840 kB at 2,048 px, which few real photos need
const LEAST_SIDE = 1024;

/** Copy a file into memory, shrunk if it is large and this browser can read it. */
export async function sendable(file, { max_side = 2048, max_upload_bytes = Infinity } = {}) {
  const side = Math.max(max_side, 1.5 * LEAST_SIDE);
  const room = max_upload_bytes - 1000;
  const budget = Math.min(BYTES_PER_SQUARE_PIXEL * side ** 2, room);
  const small = file.size > budget && (await shrunk(file, side, budget).catch(() => undefined));
  const best = small && small.size < file.size ? small : file;
  if (best.size > room) throw new Fault("upload_too_large");
  const bytes = await best.arrayBuffer().catch(() => Promise.reject(new Fault("file_gone")));
  return new File([bytes], "photo");
}

async function shrunk(file, side, budget) {
  const photo = await createImageBitmap(file); // upright, as its EXIF says
  try {
    const longest = Math.max(photo.width, photo.height);
    for (side = Math.min(side, longest); ; side *= 0.8) {
      const blob = await encoded(photo, side / longest);
      if (blob.size <= budget || side * 0.8 < LEAST_SIDE) return blob;
    }
  } finally {
    photo.close();
  }
}

function encoded(photo, zoom) {
  const [width, height] = [photo.width, photo.height].map((side) => Math.ceil(side * zoom));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(photo, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);
  let isOpaque = true; // A cut-out's transparency is its mask, which JPEG would lose.
  for (let alpha = 3; alpha < data.length && isOpaque; alpha += 4) isOpaque = data[alpha] > 127;
  return new Promise((resolve) => canvas.toBlob(resolve, isOpaque ? "image/jpeg" : "image/webp", QUALITY));
}
