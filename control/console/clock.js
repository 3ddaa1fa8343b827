// The server's time. Links and sandboxes expire by it, and the browser's clock may be far off.

/** A `Date` header has whole seconds, and takes a moment to arrive. */
const TOLERANCE = 3000;

let offset = 0;

/** Milliseconds since 1970. */
export const now = () => Date.now() + offset;

/** Takes the `Date` header of a reply from the server. */
export function synchronise(date) {
  const error = Date.parse(date) - now();
  if (Math.abs(error) > TOLERANCE) offset += error;
}
