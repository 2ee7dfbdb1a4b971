// The shopper's photo on the server. The page chooses each id itself, so that it can have the photo
// deleted whatever became of the request that sent it.

import { report } from "./elements.js";
import { call, Fault } from "./server.js";

const [RETRY_MS, PATIENCE_MS] = [5000, 8000];
const undeleted = new Set();
let again;
let isPromised = false; // The shopper asked for a removal, so must hear if it fails.

export class Person {
  #id;

  constructor(file) {
    this.file = file;
  }

  /** Send the photo, and give it back as results will show it. */
  async introduce(options) {
    await this.#upload(options);
    try {
      return (await call(`people/${this.#id}`, options)).blob;
    } catch (fault) {
      if (fault.code === "no_such_person") return this.file; // another server of several
      this.withdraw();
      throw fault;
    }
  }

  /** Call a route for this person. If the server lacks the photo, it is sent again. */
  async dress(route, fields, options) {
    const send = (who) => call(route, { ...options, fields: { ...fields, ...who } });
    const byId = () => send({ person_id: this.#id }).catch((fault) => {
      if (fault.code !== "no_such_person") throw fault;
    });
    const answer = this.#id && (await byId());
    if (answer) return answer;
    await this.#upload(options);
    return (await byId()) ?? send({ person: this.file });
  }

  /** Have the server delete its copy. */
  withdraw() {
    if (this.#id) discard(this.#id);
    this.#id = undefined;
  }

  async #upload(options) {
    this.withdraw();
    const id = crypto.getRandomValues(new Uint8Array(24)).reduce((hex, byte) => hex + byte.toString(16).padStart(2, "0"), "");
    try {
      this.#id = (await call("people", { ...options, fields: { id, person: this.file } })).json.id;
    } catch (fault) {
      if (fault.code === "no_answer") discard(id);
      throw fault;
    }
  }
}

/** Tell the shopper if the deletions that are under way, or about to be, fail. */
export function promiseRemoval() {
  isPromised = true;
  setTimeout(deleteAll); // by when aborted uploads have given up their ids
}

function discard(id) {
  undeleted.add(id);
  deleteAll();
}

async function deleteAll() {
  const outcomes = await Promise.all([...undeleted].map(async (id) => {
    const options = { method: "DELETE", keepalive: true, signal: AbortSignal.timeout(PATIENCE_MS) };
    if ((await fetch(`people/${id}`, options).catch(() => {}))?.status === 204) undeleted.delete(id);
    return !undeleted.has(id);
  }));
  if (!undeleted.size) {
    isPromised = false;
    report("remove");
  } else if (outcomes.includes(false)) {
    if (isPromised) report("remove", new Fault("not_removed"), deleteAll);
    clearTimeout(again);
    again = setTimeout(deleteAll, RETRY_MS);
  }
}

for (const event of ["online", "pagehide"]) addEventListener(event, deleteAll);
