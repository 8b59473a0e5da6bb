// Every node on the page is made here. Strings become text nodes, never markup.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(label, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, label);
  node.addEventListener("click", onClick);
  return node;
}

/** A switch between `options`, which are labels by their values. The first is chosen. */
export function radios(title, name, options) {
  const labels = Object.entries(options).map(([value, label], place) => {
    const attributes = { type: "radio", autocomplete: "off", name, value, ...(place ? {} : { checked: "" }) };
    return element("label", {}, element("input", attributes), ` ${label}`);
  });
  return element("fieldset", { class: "switch" }, element("legend", {}, title), ...labels);
}

export const picture = ({ name, url }) => element("img", { src: url, alt: name, title: name });

/** What a user wrote, after the pictures that go with it. */
export function message({ message, pictures = [] }) {
  const shown = pictures.length ? [element("span", { class: "shown-pictures" }, ...pictures.map(picture))] : [];
  return element("p", { class: "message", dir: "auto" }, ...shown, message);
}

export function percent(probability) {
  const value = 100 * probability;
  if (value === 0 || value === 100) return `${value}%`;
  if (value >= 99.95) return ">99.9%";
  if (value >= 1) return `${value.toFixed(1)}%`;
  return `${value >= 0.001 ? value.toPrecision(2) : value.toExponential(1)}%`;
}

export function bar(probability) {
  const node = element("span", { class: "bar", "aria-hidden": "true" });
  node.style.setProperty("--share", probability);
  return node;
}

/** A list of named figures, from an object. */
export function figures(values) {
  const pairs = Object.entries(values).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value)),
  );
  return element("dl", { class: "figures" }, ...pairs);
}

/** Text whose spaces and invisible characters can be seen. */
export function spelledOut(text) {
  const marks = { " ": "·", "\n": "↵", "\t": "⇥" };
  const shown = text.replace(
    /[\p{Z}\p{Cc}\p{Cf}]/gu,
    (character) => marks[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`,
  );
  return element("code", { dir: "ltr" }, shown);
}
