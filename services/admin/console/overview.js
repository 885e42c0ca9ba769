import { get, isOperator, post } from "./api.js";
import { chart, total } from "./chart.js";
import { ago, ask, badge, button, card, h, heading, notice, number, table } from "./ui.js";

const TRAFFIC = [
  ["New", "busy", ["first"]],
  ["Duplicate", "plain", ["duplicate"]],
  ["Quarantined", "warn", ["changed", "unusable"]],
];
const OUTCOMES = [
  ["Done", "good", ["done"]],
  ["Stale", "plain", ["stale"]],
  ["Retried", "warn", ["retry"]],
  ["Stuck", "bad", ["unknown", "held", "dead"]],
];

const count = (effect, ...states) => states.reduce((sum, state) => sum + (effect.states[state] ?? 0), 0);
const stuck = (effect) => count(effect, "unknown", "held", "dead");
const percent = (part, whole) => `${((100 * part) / Math.max(whole, 1)).toFixed(1)}%`;

export const waitingForPeople = (status) =>
  [...status.effects.map(stuck), ...status.sources.map((source) => source.quarantined)].reduce((a, b) => a + b, 0);

const tile = (label, value, detail, href) =>
  h(
    href ? "a.card.tile" : ".card.tile",
    href && { href },
    h("span.muted", {}, label),
    h("b", {}, value),
    h("small.muted", {}, detail),
  );

function health(effect) {
  if (effect.unreachable) return badge("unreachable");
  if (effect.pauses.length) return badge("paused");
  if (effect.gaps.length) return badge("gap");
  if (effect.is_unverified) return badge("behind", "recovering");
  if (effect.restores.length) return badge("failed", "restored");
  if (effect.pruning_failure || effect.overdue_erasures) return badge("failed", "upkeep fails");
  if (effect.lag_messages === null) return badge("unreachable", "no broker");
  return badge(Date.now() - Date.parse(effect.lag_since) > 60_000 ? "behind" : "healthy");
}

function pauseButton(effect) {
  const isPaused = effect.pauses.some((pause) => pause.kind === "operator");
  const verb = isPaused ? "Resume" : "Pause";
  const text = isPaused ? "Its waiting actions will be attempted." : "It goes on reading events, but attempts nothing.";
  const change = (fields) => post(`effects/${effect.name}/${verb.toLowerCase()}`, fields);
  return button(verb, () => ask({ title: `${verb} ${effect.name}`, text, verb }, change), ".small");
}

function troubles(consumer, isEffect) {
  const { name } = consumer;
  const close = () =>
    ask({ title: `Close the gaps of ${name}`, text: "Nothing is replayed.", verb: "Close", danger: true }, (fields) =>
      post(`gaps/${name}/close`, fields),
    );
  const gap = ({ kind, after, before }) => {
    const href = `#/replays?${new URLSearchParams({ effect: name, since: after })}`;
    const tools =
      isOperator() &&
      h(".tools", {}, isEffect && h("a.button.small", { href }, "Replay"), button("Close", close, ".small"));
    return notice("bad", `${name} has a gap (${kind}) from ${after} to ${before}.`, tools);
  };
  const acknowledge = () =>
    ask(
      { title: "Acknowledge the restore", text: "This covers every ledger that has recovered.", verb: "Acknowledge" },
      (fields) => post("restores/acknowledge", fields),
    );
  const restore = (found) =>
    notice(
      "bad",
      `The ledger of ${name} was restored to about ${found.restored_to}. It has read ${found.events} events again, and ${found.in_doubt} actions are in doubt.`,
      isOperator() && found.finished_at && h(".tools", {}, button("Acknowledge", acknowledge, ".small")),
    );
  return [
    consumer.is_unverified && notice("warn", `${name} waits until it has compared its ledger with the stream.`),
    consumer.restores.map(restore),
    consumer.unreachable && notice("bad", `The ledger of ${name} cannot be read: ${consumer.unreachable}`),
    consumer.pauses.map((pause) => notice("warn", `${name} is paused by the ${pause.kind}: ${pause.reason}`)),
    consumer.gaps.map(gap),
    consumer.pruning_failure && notice("bad", `${name} cannot remove its expired history: ${consumer.pruning_failure}`),
    consumer.overdue_erasures > 0 &&
      notice("bad", `${name} has not carried out ${consumer.overdue_erasures} erasures.`),
  ];
}

export async function overview({ since = "24h" }) {
  const status = await get("status", { since });
  const [traffic, results] = [status.inbox.series, status.effects.flatMap((effect) => effect.series)];
  const deliveries = total(
    traffic,
    TRAFFIC.flatMap(([, , kinds]) => kinds),
  );
  const duplicates = total(traffic, ["duplicate"]);
  const range = (name) =>
    h("a", { href: `#/overview?since=${name}`, ariaCurrent: name === since ? "true" : null }, name);
  const known = (effect, content) => (effect.unreachable ? "?" : content);
  const link = (effect, state, value) =>
    known(effect, h("a", { href: `#/attention?effect=${effect.name}&state=${state}` }, number(value)));

  const effects = {
    Effect: (effect) => h("b", {}, effect.name),
    Health: health,
    Done: (effect) => known(effect, number(total(effect.series, ["done"]))),
    Lag: (effect) => effect.lag_messages?.toLocaleString() ?? "?",
    Waiting: (effect) => link(effect, "pending,running", count(effect, "pending", "running")),
    "Oldest waiting": (effect) => ago(effect.oldest_waiting),
    "Need a person": (effect) => link(effect, "", stuck(effect)),
    "": (effect) => isOperator() && pauseButton(effect),
  };
  const sources = {
    Source: (source) => h("a", { href: `#/events?source=${source.name}` }, h("b", {}, source.name)),
    Deliveries: (source) => number(source.deliveries),
    Duplicates: (source) => percent(source.duplicates, source.deliveries),
    Quarantined: (source) => (source.quarantined ? badge("quarantined", number(source.quarantined)) : "0"),
    "Last seen": (source) => ago(source.last_seen),
  };
  const tiles = [
    tile("Deliveries", number(deliveries), `${number(total(traffic, ["first"]))} distinct events`),
    tile("Duplicates stopped", number(duplicates), `${percent(duplicates, deliveries)} of deliveries`),
    tile("Actions done", number(total(results, ["done"])), `by ${status.effects.length} effects`),
    tile("Need a person", number(waitingForPeople(status)), "Open the queue →", "#/attention"),
  ];
  return [
    heading(
      "Overview",
      `What came in over the last ${since}, and what came of it.`,
      h("nav.segments", { ariaLabel: "Time" }, ["1h", "24h", "7d"].map(range)),
    ),
    status.sources.map(
      ({ name, is_silent }) =>
        is_silent &&
        notice("warn", `${name} has fallen silent.`, h("a.button.small", { href: "#/reconcile" }, "Reconcile")),
    ),
    status.stream_risks.map((risk) => notice("bad", `The broker can lose events: ${risk}`)),
    troubles(status.inbox, false),
    status.effects.map((effect) => troubles(effect, true)),
    h(".tiles", {}, tiles),
    h(
      ".pair",
      {},
      card("Deliveries", chart(status, traffic, TRAFFIC)),
      card("Outcomes", chart(status, results, OUTCOMES)),
    ),
    card("Effects", table(effects, status.effects, "No effect is configured.")),
    card("Sources", table(sources, status.sources, "The inbox cannot be read.")),
  ];
}
