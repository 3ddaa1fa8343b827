// The address bar. Its fragment names the view, and its query holds the view's filters, so that
// Back, a reload and a copied link all show the same thing.

/** `#/sandboxes/ID/flows?kind=dns` is `["sandboxes", "ID", "flows"]`. */
export const route = () => parts().path.split("/").slice(1);

export const parameter = (name) => parts().query.get(name) ?? "";

/** A parameter that must be one of `values`. Anything else reads as the first of them. */
export function oneOf(name, values) {
  return values.includes(parameter(name)) ? parameter(name) : values[0];
}

/** Sets these parameters and leaves the others. It adds no step to the browser's history. */
export function remember(parameters) {
  const { path, query } = parts();
  for (const [name, value] of Object.entries(parameters)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  history.replaceState(null, "", query.size > 0 ? `${path}?${query}` : path);
}

function parts() {
  const [, path, query] = location.hash.match(/^([^?]*)\??(.*)$/);
  return { path: path || "#/", query: new URLSearchParams(query) };
}
