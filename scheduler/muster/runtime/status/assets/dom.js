// Builds the page from elements and text nodes only, so that no name or message becomes markup.

export const byId = (id) => document.getElementById(id);

/** `h("a.link", {href}, "text")`. An attribute such as `--x` is set as a style property. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Show these children, touching only what differs, so that focus and selected text survive. */
export function fill(parent, ...children) {
  const wanted = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  wanted.forEach((child, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.cloneNode().isEqualNode(child.cloneNode())) fill(old, ...child.childNodes);
    else {
      const focused = old === document.activeElement;
      old.replaceWith(child);
      if (focused) child.focus?.();
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const present = (children) => children.flat().filter((each) => each || each === 0);

/** What the visitor has chosen. It lives in the address, so that a view can be shared. */
export const chosen = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";

export function addressWith(key, value) {
  const choices = new URLSearchParams(location.hash.slice(1));
  choices.delete("/");
  if (value) choices.set(key, value);
  else choices.delete(key);
  return `#${choices}`.replace(/^#$/, "#/"); // A bare "#" would scroll to the top.
}

/** A link that makes a choice, or undoes it if it is made. */
export function choice(selector, key, value, attributes, ...children) {
  const made = chosen(key) === value;
  const href = addressWith(key, made ? "" : value);
  return h(selector, { href, "aria-current": made, ...attributes }, ...children);
}

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
export const number = (value) => NUMBERS.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(2)}%`;

export function age(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.floor(seconds)} s`;
}

const PALETTE = [
  "#4c78e8", "#f0993a", "#2fb39a", "#d9609f", "#9470e0", "#8db63c", "#e2604f", "#3db4dd", "#c9a92c",
];
const colours = new Map([["", "#8a919e"]]);

/** A team keeps its colour while the page is open. Other schedulers' pods are grey. */
export function colourOf(team) {
  const next = colours.size - 1;
  if (!colours.has(team)) {
    colours.set(team, PALETTE[next] ?? `hsl(${(next * 137.5) % 360} 55% ${48 + 8 * (next % 3)}%)`);
  }
  return colours.get(team);
}

export const swatch = (team) => h("span.swatch", { "--colour": colourOf(team) });
