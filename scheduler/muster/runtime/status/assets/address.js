// What the visitor has chosen. All of it lives in the address, so that any view can be shared.

import { h } from "./dom.js";

const choices = () => new URLSearchParams(location.hash.replace(/^#\/?/, ""));

export const chosen = (key) => choices().get(key) ?? "";

/** The present address with these changes. An empty value undoes a choice. */
export function addressWith(changes) {
  const all = choices();
  for (const [key, value] of Object.entries(changes)) {
    if (value) all.set(key, value);
    else all.delete(key);
  }
  return `#${String(all) || "/"}`; // A bare "#" would scroll to the top.
}

/** A link that makes a choice, or undoes it if it is made. */
export function choice(selector, key, value, attributes, ...children) {
  const made = chosen(key) === value;
  const href = addressWith({ [key]: made ? "" : value });
  return h(selector, { href, "aria-current": made, "data-key": `${key} ${value}`, ...attributes }, ...children);
}

export const gangLink = (id, ...children) => choice("a.id", "gang", id, { title: id }, children.length ? children : id);
export const nodeLink = (name) => choice("a", "node", name, {}, name);
