// Calling the server, and saying in a shopper's words what went wrong.

const PATIENCE_MS = 8000;
const SMALL_BYTES = 20_000; // too few for a progress bar
const STAND = "Stand upright and face the camera.";

const WORDS = {
  no_person: "We could not find anyone in this photo. Use one where the person faces the camera, with head, shoulders and hips in view.",
  several_people: "There is more than one person in this photo. Use one of a person alone.",
  torso_cut_off: "Part of the upper body is missing. Step back, so that both shoulders and the hips show.",
  not_upright: `The person is bent over or lying down. ${STAND}`,
  side_view: `The person is seen from the side. ${STAND}`,
  back_view: `The person is seen from behind. ${STAND}`,
  person_unclear: "We could not tell whom to dress. Stand alone, clear of other people, posters and clothes.",
  person_too_small: "The person is too small in this photo. Come closer, or use a larger photo.",
  not_full_length: "We need to see the person from head to foot. Step back, or use another photo.",
  no_face: "We need to see the face. Use a photo that shows it.",
  person_in_dress: "You are wearing a dress in this photo. Choose “Whole outfit”, or another photo.",
  no_garment: "We could not make out the garment. Use a photo of it alone, on a plain background of another colour.",
  not_a_top: "Only tops can be tried on. Use a photo of a T-shirt, shirt, jumper or jacket.",
  garment_is_worn: "This photo shows a person. Use a photo of the garment alone.",
  not_in_photo: "This photo does not show that part of an outfit. Choose another part, or another photo.",
  garment_not_placed: "This does not fit your pose. Use a photo with more of you in it, facing the camera.",
  garment_unusable: "This garment cannot be tried on just now. Please pick another.",
  no_such_garment: "This garment is no longer offered. Please pick another.",
  unreadable_photo: "This file is not a photo that we can read. Choose a JPEG or PNG.",
  no_heic: "We cannot read this kind of photo. Choose a JPEG or PNG, or a screenshot of it.",
  photo_too_large: "This photo is too large. Choose a smaller one, or a screenshot of it.",
  upload_too_large: "This photo is too large. Choose a smaller one, or a screenshot of it.",
  file_gone: "This file could not be opened. If it was moved, choose it again.",
  no_https: "The live mirror needs a secure page, whose address starts with https. You can still use a photo.",
  no_mirror: "The live mirror is not available here. You can still use a photo.",
  not_finite: "This garment and this photo do not work together. Please try another.",
};
const PASSING = {
  busy: "The fitting room is busy just now.",
  upload_too_slow: "Your photo took too long to send. Check your connection.",
  no_answer: "The fitting room is not answering. Check your connection.",
  not_removed: "We could not remove your photo from the server, and will keep trying. Check your connection.",
  camera_refused: "The camera is blocked. Allow it for this page in your browser’s settings, or use a photo.",
  camera_missing: "We could not find a camera. Connect one, or use a photo.",
  camera_failed: "The camera is not working. Close other apps that use it, or use a photo.",
};

export class Fault extends Error {
  constructor(code, photo) {
    super(WORDS[code] ?? PASSING[code] ?? "Something went wrong on our side.");
    Object.assign(this, { code, photo, mayPass: !(code in WORDS) });
  }
}

/**
 * Make a request, and give its `blob`, `json` and `header(name)`, or throw a Fault.
 * A slow one is awaited while bytes move or the server still lives. `onProgress` is told of the
 * share sent, then of the share received. It is an XMLHttpRequest, since fetch cannot tell the first.
 */
export async function call(url, { fields, signal, onProgress } = {}) {
  const request = Object.assign(new XMLHttpRequest(), { responseType: "blob" });
  const body = fields && new FormData();
  for (const [name, value] of Object.entries(fields ?? {})) body.set(name, value);
  let movedAt = 0;
  const moved = (isSending) => ({ loaded, total }) => {
    movedAt = performance.now();
    onProgress?.({ isSending, share: total > SMALL_BYTES && loaded < total ? loaded / total : undefined });
  };
  request.upload.onloadstart = request.upload.onprogress = moved(true);
  request.onprogress = moved(false);
  const abort = () => request.abort();
  const watch = setInterval(() => {
    const askedAt = performance.now();
    fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => movedAt < askedAt && abort());
  }, PATIENCE_MS / 2);
  signal?.addEventListener("abort", abort);
  await new Promise((resolve) => {
    if (signal?.aborted) return resolve();
    request.onloadend = resolve;
    request.open(body ? "POST" : "GET", url);
    request.send(body);
  });
  clearInterval(watch);
  const { status, response: blob } = request;
  const json = await new Response(blob?.type.includes("json") ? blob : "").json().catch(() => null);
  if (signal?.aborted) throw new Fault("no_answer");
  if (status === 200) return { blob, json, header: (name) => request.getResponseHeader(name) };
  // A gateway's own errors have no code.
  throw new Fault(json?.code ?? (status === 413 ? "upload_too_large" : "no_answer"), json?.photo);
}
