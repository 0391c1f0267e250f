// What every page needs: elements whose text stays text, and requests to the server.

const BASE = new URL("..", import.meta.url);

export const byId = (id) => document.getElementById(id);

/** Make an element. Strings among its children become text, and never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Show a text in an element, or hide the element if there is none. */
export function tell(id, text) {
  byId(id).textContent = text ?? "";
  byId(id).hidden = !text;
}

/** Whether a key press is meant for a field, or for the browser itself. */
export function isTyping(event) {
  const isField = event.target.matches("textarea, select, input[type=search]");
  const isArrow = event.key.startsWith("Arrow") && event.target.matches("input[type=range], input[type=radio]");
  return isField || isArrow || event.ctrlKey || event.metaKey || event.altKey;
}

export function address(path, query = {}) {
  const url = new URL(path, BASE);
  url.search = new URLSearchParams(query);
  return url.href;
}

/** The server has answered, and said no. Asking again would not help. */
export class Refusal extends Error {}

/** Get JSON from the server, or with a `body` post it. */
export async function ask(path, query, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(address(path, query), options).catch(() => {
    throw new Error("The server does not answer.");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  const Failure = response.status >= 400 && response.status < 500 ? Refusal : Error;
  throw new Failure(reply?.error ?? `The server failed (${response.status}). Its terminal and log have the cause.`);
}
