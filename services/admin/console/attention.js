import { filled, get, isOperator, post } from "./api.js";
import {
  ago,
  ask,
  badge,
  button,
  card,
  choice,
  closeButton,
  code,
  dialog,
  eventLink,
  field,
  form,
  go,
  h,
  heading,
  named,
  notice,
  prose,
  table,
} from "./ui.js";

/** Each decision's label, the states that it is offered for, and what it means. */
const DECISIONS = {
  retry: ["Retry", ["dead", "pending"], "It was certainly not done. It will be attempted again now."],
  release: ["Release", ["held"], "It will go ahead."],
  "mark-done": ["Mark done", ["unknown", "dead", "held"], "Record that it did happen. Nothing is sent."],
  replan: ["Plan again", ["dead", "held", "pending"], "Its event will be planned again by the rules as they are now."],
  redo: ["Redo", ["unknown", "done"], "It will be done again. If it happened before, it happens twice."],
  dismiss: ["Dismiss", ["unknown", "dead", "held", "pending"], "It will never be done."],
  assign: ["Assign", ["unknown", "dead", "held"], "Only the owner and the note are recorded."],
};

/** Not `crypto.randomUUID`, which browsers offer only over HTTPS. */
const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

/** It names the versions that are on the screen. Confirming one dialog again sends the same `id`, and changes nothing more. */
async function resolve(id, actions, decision, fields) {
  const refusals = [];
  for (const effect of new Set(actions.map((action) => action.effect))) {
    const own = actions.filter((action) => action.effect === effect);
    const versions = Object.fromEntries(own.map((action) => [action.key, action.version]));
    const request = { id, effect, keys: Object.keys(versions), versions, decision, ...filled(fields) };
    const { refused } = await post("actions/resolve", request);
    refusals.push(...refused.map(([, why]) => why));
  }
  if (refusals.length) throw new Error(`${refusals.length} of ${actions.length} not changed: ${refusals[0]}.`);
}

/** Buttons for the decisions that apply to every one of `actions`. */
export function decisions(actions) {
  // What was never attempted, because planning failed, has nothing to retry.
  const suits = (decision, states) => (action) =>
    states.includes(action.state) && !(decision === "retry" && action.state === "dead" && action.attempts === 0);
  const offer = ([decision, [verb, states, text]]) => {
    const title =
      actions.length === 1
        ? `${verb}: ${actions[0].effect}, ${actions[0].event_id}`
        : `${verb}: ${actions.length} actions`;
    const question = { title, text, verb, danger: decision === "redo", more: field("Owner (optional)", "owner") };
    const open = () => {
      const id = newId();
      ask(question, (fields) => resolve(id, actions, decision, fields));
    };
    return actions.every(suits(decision, states)) && button(verb, open, ".small");
  };
  return isOperator() && actions.length > 0 && h(".tools", {}, Object.entries(DECISIONS).map(offer));
}

export async function showPayload(id) {
  const text = await get(`payloads/${id}`).catch((error) => error.message);
  dialog("Payload", h("pre", { tabIndex: 0 }, text), h(".tools", {}, closeButton("Close")));
}

/** The button that compares a quarantined version with the first, or shows an unusable request. */
export function review(entry) {
  const open = async () => {
    const columns = {
      Field: (row) => code(row.path),
      First: (row) => code(row.first),
      Second: (row) => code(row.second),
    };
    const evidence = entry.event_key
      ? get(`quarantine/${entry.id}/differences`).then((rows) => table(columns, rows, "No field differs."))
      : get(`payloads/${entry.id}`).then((text) => h("pre", { tabIndex: 0 }, text));
    const options = {
      "": "Keep the first version",
      yes: "Accept the second for waiting actions. Nothing is done again.",
    };
    const more = [
      await evidence.catch((error) => h("p.error", {}, error.message)),
      entry.event_key && choice("Decision", "accept", options),
    ];
    ask(
      { title: `Quarantined: ${entry.event_id ?? "a request"}`, text: entry.reason, verb: "Close entry", more },
      ({ note, accept }) => post(`quarantine/${entry.id}/resolve`, { note, accept: Boolean(accept) }),
    );
  };
  return isOperator() && button("Review", open, ".small");
}

const STATES = {
  "": "Need a person",
  unknown: "Unknown",
  held: "Held",
  dead: "Dead",
  "pending,running": "Waiting",
  done: "Done",
  withdrawn: "Withdrawn",
  all: "All",
};

export async function attention(query, status) {
  const [page, quarantine] = await Promise.all([get("actions", query), get("quarantine").catch(() => null)]);
  const boxes = new Map(
    page.items.map((action) => [action, h("input", { type: "checkbox", ariaLabel: `Select ${action.event_id}` })]),
  );
  const bulk = h(".bulk");
  const showBulk = () => {
    const chosen = page.items.filter((action) => boxes.get(action).checked);
    const all = () => {
      for (const box of boxes.values()) box.checked = chosen.length < boxes.size;
      showBulk();
    };
    const toggle = button(chosen.length < boxes.size ? "Select all" : "Select none", all, ".small");
    bulk.replaceChildren(toggle, h("span.muted", {}, `${chosen.length} selected`), decisions(chosen) || "");
  };
  for (const box of boxes.values()) box.onchange = showBulk;
  showBulk();

  const filters = form(
    ".filters",
    (fields) => go("attention", filled(fields)),
    choice("State", "state", STATES, query.state),
    choice("Effect", "effect", named(status.effects, "All"), query.effect),
    Object.entries({ reason_code: "Reason code", rule: "Rule", revision: "Revision", owner: "Owner" }).map(
      ([name, label]) => field(label, name, { value: query[name] ?? "" }),
    ),
    h("button.primary", {}, "Filter"),
  );
  const actions = {
    Event: (action) =>
      h(
        ".select",
        {},
        isOperator() && boxes.get(action),
        h("", {}, eventLink(action.event_key, action.event_id), h("p.muted", {}, ago(action.created_at))),
      ),
    Effect: (action) => [h("b", {}, action.effect), h("p.muted", {}, `${action.rule} · `, code(action.revision))],
    State: (action) => [
      badge(action.state),
      action.reason_code && h("p.muted", {}, code(action.reason_code)),
      action.owner && h("p.muted", {}, action.owner),
    ],
    Reason: (action) => h(".stack", {}, prose(action.reason), decisions([action])),
  };
  const entries = {
    Event: (entry) => (entry.event_key ? eventLink(entry.event_key, entry.event_id) : code(entry.event_id)),
    Source: (entry) => entry.source,
    Reason: (entry) => prose(entry.reason),
    Received: (entry) => ago(entry.received_at),
    "": review,
  };
  const older =
    page.next &&
    h("a.button", { href: `#/attention?${new URLSearchParams({ ...query, cursor: page.next })}` }, "Older");
  return [
    heading("Needs attention", "hooklatch does not guess. These wait for a person."),
    page.unreachable.map((ledger) => notice("bad", `Not listed, as its ledger cannot be read: ${ledger}`)),
    card(null, filters),
    card(
      "Actions",
      isOperator() && boxes.size > 1 && bulk,
      table(actions, page.items, "No action is waiting here."),
      older,
    ),
    card(
      "Quarantine",
      table(entries, quarantine?.items ?? [], quarantine ? "Nothing is in quarantine." : "The inbox cannot be read."),
    ),
  ];
}
