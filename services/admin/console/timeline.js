import { get, isOperator } from "./api.js";
import { decisions, review, showPayload } from "./attention.js";
import { badge, button, card, code, h, heading, notice, prose, table, tone } from "./ui.js";

function step(entry, start) {
  const seconds = (Date.parse(entry.at) - start) / 1000;
  const offset = seconds < 120 ? `+${seconds.toFixed(3)} s` : new Date(entry.at).toLocaleString();
  const title = h("p", {}, h("b", {}, entry.by), h("span", {}, entry.step), badge(entry.outcome));
  const body = h("", {}, title, entry.detail && h("p.muted", {}, prose(entry.detail)));
  return h(
    "li",
    {},
    h("time.muted", { dateTime: entry.at, title: entry.at }, offset),
    h(`i.fill.${tone(entry.outcome)}`),
    body,
  );
}

export async function timeline(_query, _status, key) {
  const { event, ...story } = await get(`events/${key}`);
  const facts = {
    Source: event.source,
    Object: code(event.object_id),
    Account: code(event.account),
    Occurred: event.occurred_at ? new Date(event.occurred_at).toLocaleString() : "–",
    Received: new Date(event.received_at).toLocaleString(),
    Deliveries: String(event.deliveries),
  };
  const answers = {
    Effect: (answer) => h("b", {}, answer.effect),
    Outcome: (answer) => badge(answer.outcome),
    Why: (answer) => [
      prose(answer.summary),
      answer.actions.map((action) => action.change && h("p.muted", {}, code(action.change))),
    ],
    "": (answer) => answer.actions.map((action) => decisions([action])),
  };
  const replay = `#/replays?${new URLSearchParams({ event_id: event.event_id, source: event.source })}`;
  const open = story.quarantine.filter((entry) => !entry.closed_at);
  return [
    heading(
      event.event_id,
      event.type,
      story.trace_url && h("a.button", { href: story.trace_url, target: "_blank", rel: "noopener" }, "Open trace"),
      isOperator() && [
        button("Payload", () => showPayload(event.payload_id)),
        h("a.button", { href: replay }, "Replay"),
      ],
    ),
    story.warnings.map((warning, index) => notice("warn", `Note: ${warning}.`, index === 0 && open.map(review))),
    card(
      null,
      h(
        "dl.facts",
        {},
        Object.entries(facts).map(([name, value]) => h("", {}, h("dt.muted", {}, name), h("dd", {}, value))),
      ),
    ),
    card("What each effect did", table(answers, story.effects, "No effect is configured.")),
    card(
      "Timeline",
      h(
        "ol.timeline",
        {},
        story.timeline.map((entry) => step(entry, Date.parse(event.received_at))),
      ),
    ),
  ];
}
