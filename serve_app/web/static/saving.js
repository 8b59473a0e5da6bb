// Writes a result as one HTML file, with the page's styles and the modules that draw it.

import { element } from "./dom.js";

const IMPORT = /^(import .*")\.\/([\w-]+\.js)";$/gm;

/** It comes from the browser's cache, so saving needs no server. */
async function source(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`${name} is missing.`);
  return response.text();
}

/** Adds a module and all that it imports to `imports`, an import map of `data:` URLs. */
async function gather(name, imports) {
  if (name in imports) return;
  imports[name] = null;
  const text = await source(name);
  imports[name] = `data:text/javascript;charset=utf-8,${encodeURIComponent(text.replace(IMPORT, '$1$2";'))}`;
  await Promise.all([...text.matchAll(IMPORT)].map(([, , other]) => gather(other, imports)));
}

/** The result as it stands, for a preview that runs no script. Text is escaped by the browser. */
function preview(view) {
  const result = view.result.cloneNode(true);
  for (const node of result.querySelectorAll(".actions, .command, .switch")) node.remove();
  const work = element("div", { class: "work" }, result);
  return element("section", { "aria-label": view.root.getAttribute("aria-label") }, work).outerHTML;
}

/** The file gets `data` and the view's result, and nothing of the forms: so no key. */
export async function download(view, data) {
  // Without a "<", no text can end the script element that holds it.
  const json = JSON.stringify({ view: view.name, data }).replaceAll("<", "\\u003c");
  const [shown, imports] = [preview(view), {}];
  const [style] = await Promise.all([source("style.css"), gather("saved.js", imports)]);
  const nonce = crypto.getRandomValues(new Uint32Array(4)).join("");
  const html = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'nonce-${nonce}'; style-src 'unsafe-inline'; img-src data:">
<title>logprobe: ${view.name}</title>
<style>${style}</style>
<script type="importmap" nonce="${nonce}">${JSON.stringify({ imports })}</script>
<script type="module" nonce="${nonce}">import "saved.js";</script>
<script type="application/json" id="saved">${json}</script>
<header><h1>logprobe</h1></header>
<main>${shown}</main>
</html>
`;
  const href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  element("a", { href, download: `logprobe-${view.name}.html` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // some browsers read it only after a dialog
}
