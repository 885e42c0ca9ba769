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

/** One event of a workflow, with every action that it has led to. */
function link({ event, depth, effects }, current) {
  const action = (action) =>
    h(
      "li",
      {},
      h("p", {}, h("b", {}, action.effect), h("span", {}, ruleOf(action)), badge(action.state)),
      h("p.muted", {}, prose(whyOf(action))),
    );
  const answer = (answer) =>
    answer.actions.length > 0
      ? answer.actions.map(action)
      : h(
          "li",
          {},
          h("p", {}, h("b", {}, answer.effect), badge(answer.outcome)),
          h("p.muted", {}, prose(answer.summary)),
        );
  const name =
    event.event_key === current ? h("b", {}, event.type) : h("a", { href: `#/event/${event.event_key}` }, event.type);
  const row = h(
    "li",
    {},
    h("p", {}, name, h("span.muted", {}, `from ${event.source}`)),
    h("ul", {}, effects.map(answer)),
  );
  row.style.setProperty("--depth", depth);
  return row;
}

function ruleOf(action) {
  return action.item ? `rule ${action.rule}, item ${action.item}` : `rule ${action.rule}`;
}

function whyOf(action) {
  const due = action.state === "pending" && action.due_at && `due ${new Date(action.due_at).toLocaleString()}`;
  return [action.reason ?? action.destination_id, due].filter(Boolean).join("; ");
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
      answer.actions.length > 1 &&
        answer.actions.map((action) => h("p", {}, badge(action.state), ` ${ruleOf(action)} `, prose(whyOf(action)))),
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
    story.chain.length > 0 &&
      card(
        "Workflow",
        h(
          "ol.chain",
          {},
          story.chain.map((each) => link(each, event.event_key)),
        ),
      ),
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
