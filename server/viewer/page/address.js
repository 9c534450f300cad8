// The page's state is its address. Controls only change the address, and the page is drawn from it.
export const address = new EventTarget();

export const place = () => Object.fromEntries(new URLSearchParams(location.search));

export function link(changes) {
  const entries = Object.entries({ ...place(), ...changes }).filter(([, value]) => value != null && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : location.pathname;
}

// Records a choice that the page has made itself, such as opening the first group, without a step for Back.
export const settle = (changes) => history.replaceState(history.state, "", link(changes));

// Successive changes of one `gesture`, such as typing in a field, are one step for Back.
export function go(changes, gesture = null) {
  const target = link(changes);
  if (target === link({})) return;
  history[gesture && history.state === gesture ? "replaceState" : "pushState"](gesture, "", target);
  address.dispatchEvent(new Event("change"));
}

addEventListener("popstate", () => address.dispatchEvent(new Event("change")));
