// Spares a zoom or a selection from going through every stack again.

/** Returns a cache of one result, which is computed anew only when one of its keys has changed. */
export function memo() {
  let known = [];
  let result;
  /** @type {<T>(keys: unknown[], compute: () => T) => T} */
  const cached = (keys, compute) => {
    if (keys.some((key, index) => key !== known[index])) [known, result] = [keys, compute()];
    return result;
  };
  return cached;
}
