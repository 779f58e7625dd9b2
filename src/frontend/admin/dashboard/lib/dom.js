// Creates and updates DOM elements. Strings always become text nodes, so untrusted text is never parsed as HTML.

/** @typedef {Node | string | number | false | null | undefined} LeafChild */
/** @typedef {LeafChild | Child[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/** Event handlers are set as properties, so that `patchElement` can copy them to a reused element. */
const HANDLER_PROPERTIES = ["onclick", "onkeydown", "onpointermove", "onpointerdown", "onpointerleave", "onblur"];

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Updates the child nodes of `parent` to match `children`. Reuses existing nodes, to preserve focus and text selection.
 * An element is replaced if its tag or `data-key` differs, and is not updated if it has `data-skip-patch`.
 *
 * @param {Element} parent
 * @param {Child} children
 */
export function patchChildren(parent, children) {
  const newNodes = convertToNodes(children);
  newNodes.forEach((newNode, index) => {
    const oldNode = parent.childNodes[index];
    if (!oldNode) parent.append(newNode);
    else if (oldNode.nodeName !== newNode.nodeName || getNodeKey(oldNode) !== getNodeKey(newNode))
      oldNode.replaceWith(newNode);
    else if (oldNode instanceof Element && newNode instanceof Element) patchElement(oldNode, newNode);
    else if (oldNode.nodeValue !== newNode.nodeValue) oldNode.nodeValue = newNode.nodeValue;
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild?.remove();
}

/**
 * @param {Element} oldElement
 * @param {Element} newElement
 */
function patchElement(oldElement, newElement) {
  if (oldElement.hasAttribute("data-skip-patch") && newElement.hasAttribute("data-skip-patch")) return;
  for (const name of oldElement.getAttributeNames())
    if (!newElement.hasAttribute(name)) oldElement.removeAttribute(name);
  for (const { name, value } of newElement.attributes)
    if (oldElement.getAttribute(name) !== value) oldElement.setAttribute(name, value);
  for (const name of HANDLER_PROPERTIES) Reflect.set(oldElement, name, Reflect.get(newElement, name));
  patchChildren(oldElement, [...newElement.childNodes]);
}

/** @param {Node} node */
function getNodeKey(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child} children
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...convertToNodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function convertToNodes(child) {
  if (Array.isArray(child)) return child.flatMap(convertToNodes);
  if (child === false || child == null || child === "") return [];
  return [child instanceof Node ? child : new Text(String(child))];
}
