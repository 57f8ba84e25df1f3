// Builds the page from elements and text nodes only, so that no name or message becomes markup.

export const byId = (id) => document.getElementById(id);

/** `h("a.link", {href}, "text")`. An attribute such as `--x` is set as a style property. */
export const h = (...parts) => build("http://www.w3.org/1999/xhtml", ...parts);
export const svg = (...parts) => build("http://www.w3.org/2000/svg", ...parts);

function build(namespace, selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((each) => each || each === 0);

/**
 * Show these children in the elements that are there, so that focus, scrolling, selected text and
 * open details survive. An element with a `data-key` only ever shows what has that key.
 */
export function fill(parent, ...children) {
  const spare = new Map();
  for (const old of [...parent.childNodes].reverse()) {
    if (!spare.has(identity(old))) spare.set(identity(old), []);
    spare.get(identity(old)).push(old);
  }
  const nodes = present(children).map((each) => {
    const wanted = each instanceof Node ? each : new Text(each);
    const old = spare.get(identity(wanted))?.pop();
    return old ? update(old, wanted) : wanted;
  });
  const hadFocus = [...parent.childNodes].findIndex((each) => each.contains(document.activeElement));
  for (const old of [...spare.values()].flat()) old.remove();
  arrange(parent, nodes);
  if (hadFocus >= 0 && !parent.contains(document.activeElement)) focusNear(nodes[hadFocus] ?? nodes.at(-1) ?? parent);
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;

function update(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Text) return Object.assign(old, { data: wanted.data });
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // `open` is the visitor's.
    if (name === "style") old.style.cssText = wanted.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  fill(old, [...wanted.childNodes]);
  return old;
}

/** A node that is moved loses its focus and selection, so the others move around such a one. */
function arrange(parent, nodes) {
  const { anchorNode } = getSelection();
  let next = parent.firstChild;
  for (const node of nodes) {
    const stays = node === next || node.contains(document.activeElement) || node.contains(anchorNode);
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** What had the focus has gone. Tabbing goes on from where it was, not from the top of the page. */
function focusNear(node) {
  const element = node instanceof Element ? node : node.parentElement;
  const target = element.matches("a") ? element : element.querySelector("a") ?? element.closest("section");
  target?.focus({ preventScroll: true });
}
