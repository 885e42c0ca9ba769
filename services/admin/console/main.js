// Signing in, the frame around every page, and the choice of page from the URL's fragment.

import { get, session, signIn, signOut } from "./api.js";
import { attention } from "./attention.js";
import { events } from "./events.js";
import { overview, waitingForPeople } from "./overview.js";
import { reconcile, report } from "./reconcile.js";
import { replay, replays } from "./replays.js";
import { timeline } from "./timeline.js";
import { badge, button, field, form, h, notice } from "./ui.js";

/** Each page, the menu entry that it is under, and after how many seconds it is drawn again. */
const PAGES = {
  overview: [overview, "overview", 5],
  events: [events, "events"],
  event: [timeline, "events", 3],
  attention: [attention, "attention", 3],
  replays: [replays, "replays"],
  replay: [replay, "replays", 1],
  reconcile: [reconcile, "reconcile"],
  report: [report, "reconcile"],
};
const MENU = {
  overview: "Overview",
  events: "Events",
  attention: "Needs attention",
  replays: "Replays",
  reconcile: "Reconcile",
};

const brand = () => h(".brand", {}, h("img", { src: "icon.svg", alt: "" }), "hooklatch");
const [menu, main] = [h("nav", { ariaLabel: "Pages" }), h("main")];
let turn = 0;

function askForToken() {
  const submit = async ({ token }) => {
    await signIn(token.trim());
    await start();
  };
  const token = field("Admin token", "token", { type: "password", required: true });
  const hint = h("p.muted", {}, "One of admin.tokens, or the link that hooklatch dev prints.");
  document.body.replaceChildren(
    h("main.sign-in", {}, form(".card.stack", submit, brand(), token, h("button.primary", {}, "Sign in"), hint)),
  );
  token.control.focus();
}

function drawMenu(current, status) {
  const waiting = waitingForPeople(status);
  const entry = ([name, label]) =>
    h(
      "a",
      { href: `#/${name}`, ariaCurrent: name === current ? "page" : null },
      label,
      name === "attention" && waiting > 0 && badge("held", String(waiting)),
    );
  menu.replaceChildren(...Object.entries(MENU).map(entry));
}

/** Drawing again would take away what someone is in the middle of. */
const isBusy = () =>
  document.hidden ||
  !getSelection().isCollapsed ||
  document.querySelector("dialog, input:checked, form:focus-within, :is(a, button):focus-visible");

async function draw(isNewPage) {
  const mine = ++turn;
  const [, name, key, search] = location.hash.match(/^#\/(\w+)\/?([\w-]*)\??(.*)/) ?? [];
  const [page, section, seconds] = Object.hasOwn(PAGES, name) ? PAGES[name] : PAGES.overview;
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    const status = await get("status", { since: "1m" });
    const content = await page(query, status, key);
    if (mine !== turn) return;
    drawMenu(section, status);
    main.replaceChildren(h(".page", {}, content));
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return askForToken();
    main.replaceChildren(h(".page", {}, notice("bad", error.message)));
  }
  document.title = `${main.querySelector("h1")?.textContent ?? "Error"} · hooklatch`;
  if (isNewPage) main.querySelector("h1")?.focus();

  const wait = 1000 * (query.live || main.querySelector(".unfinished") ? 2 : seconds);
  const again = () => mine === turn && (isBusy() ? setTimeout(again, wait) : draw(false));
  if (wait) setTimeout(again, wait);
}

function switchTheme() {
  const isDark = getComputedStyle(document.documentElement).colorScheme === "dark";
  localStorage.theme = isDark ? "light" : "dark";
  applyTheme();
}

function applyTheme() {
  document.documentElement.dataset.theme =
    localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}

async function start() {
  // A sign-in link has its token in the fragment, which no server or log ever sees.
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  try {
    if (token) {
      history.replaceState(null, "", location.pathname);
      await signIn(decodeURIComponent(token));
    }
    Object.assign(session, await get("me"));
  } catch {
    return askForToken();
  }
  const leave = () => signOut().finally(() => location.reload());
  const who = h("p", {}, h("b", {}, session.name), h("span.muted", {}, ` ${session.role}`));
  const footer = h(
    "footer",
    {},
    who,
    h(".tools", {}, button("Theme", switchTheme, ".small"), button("Sign out", leave, ".small")),
  );
  document.body.replaceChildren(h("aside", {}, brand(), menu, footer), main);
  await draw(true);
}

applyTheme();
addEventListener("hashchange", () => (main.isConnected && !location.hash.startsWith("#token=") ? draw(true) : start()));
addEventListener("refresh", () => draw(true));
start();
