// The parts that pages are made of. Text always goes in as text nodes, never as markup.

/** `h("a.button", { href }, "text")`. A child that is null or false is left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  Object.assign(element, properties);
  element.append(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

const TONES = {
  good: ["done", "first", "planned", "added", "replaced", "redone", "mark-done", "healthy"],
  warn: ["unknown", "held", "retry", "changed", "not_seen", "paused", "blocked", "in_doubt", "quarantined", "behind"],
  bad: ["dead", "rejected", "failed", "unreachable", "unusable", "gap"],
  busy: ["pending", "running", "preview"],
};

export const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "plain";
export const badge = (word, text = word.replaceAll("_", " ")) => h(`span.badge.${tone(word)}`, {}, text);
export const number = (value) => value.toLocaleString();
export const code = (text) => (text ? h("code", {}, text) : h("span.muted", {}, "–"));
/** A reason, with what it quotes in backticks set as code. */
export const prose = (text) =>
  h(
    "span",
    {},
    (text ?? "–").split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code.quote", {}, part) : part)),
  );
export const eventLink = (key, id) => h("a.id", { href: `#/event/${key}` }, id ?? key);
export const button = (text, onclick, style = "") => h(`button${style}`, { type: "button", onclick }, text);
export const notice = (kind, ...content) => h(`.notice.${kind}`, { role: "status" }, content);

export function ago(time) {
  if (!time) return h("span.muted", {}, "–");
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const units = Object.entries({ d: 86400, h: 3600, m: 60 });
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? ["s", 1];
  return h("time", { dateTime: time, title: time }, `${Math.floor(seconds / size)}${unit} ago`);
}

export const heading = (title, subtitle, ...tools) =>
  h(
    "header.heading",
    {},
    h("", {}, h("h1", { tabIndex: -1 }, title), h("p.muted", {}, subtitle)),
    h(".tools", {}, tools),
  );

export const card = (title, ...content) => h("section.card", {}, title && h("h2", {}, title), content);

/** `columns` maps each heading to a function of the row. On a phone, each row becomes a block with labels. */
export function table(columns, rows, whenEmpty) {
  if (rows.length === 0) return h("p.empty", {}, whenEmpty);
  const cell = (row, [label, content]) => {
    const element = h("td", {}, h("", {}, content(row)));
    element.dataset.label = label;
    return element;
  };
  const head = Object.keys(columns).map((label) => h("th", { scope: "col" }, label));
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      Object.entries(columns).map((column) => cell(row, column)),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

export const field = (label, name, properties = {}) =>
  h("label", {}, label, h("input", { name, autocomplete: "off", spellcheck: false, ...properties }));

/** `options` maps values to their labels. */
export function choice(label, name, options, value = "") {
  const option = ([key, text]) => h("option", { value: key, selected: key === value }, text);
  return h("label", {}, label, h("select", { name }, Object.entries(options).map(option)));
}

export const named = (items, all) => ({ "": all, ...Object.fromEntries(items.map(({ name }) => [name, name])) });

/** A form that gives its fields to `submit`, and shows the error if that fails. */
export function form(style, submit, ...content) {
  const error = h("p.error", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    event.submitter.disabled = true;
    error.textContent = "";
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
    } catch (failure) {
      error.textContent = failure.message;
    }
    event.submitter.disabled = false;
  };
  return h(`form${style}`, { onsubmit }, content, error);
}

export const go = (path, query = {}) => location.assign(`#/${path}?${new URLSearchParams(query)}`);
export const refresh = () => dispatchEvent(new Event("refresh"));

export function dialog(title, ...content) {
  const element = h("dialog", { ariaLabel: title, onclose: () => element.remove() }, h("h2", {}, title), content);
  document.body.append(element);
  element.showModal();
  return element;
}

export const closeButton = (text) => button(text, (event) => event.target.closest("dialog").close());

/** Asks for the note that every change needs, makes the change, and shows the page again. */
export function ask({ title, text, verb, danger, more }, change) {
  const submit = async (fields) => {
    await change(fields);
    element.close();
    refresh();
  };
  const confirm = h(danger ? "button.danger" : "button.primary", {}, verb);
  const note = field("Why? This goes on the record.", "note", { required: true, spellcheck: true });
  const buttons = h(".tools", {}, closeButton("Cancel"), confirm);
  const element = dialog(title, form(".stack", submit, h("p", {}, text), note, more, buttons));
}
