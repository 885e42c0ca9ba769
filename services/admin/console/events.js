import { filled, get } from "./api.js";
import { ago, badge, card, choice, code, eventLink, field, form, go, h, heading, named, notice, table } from "./ui.js";

/** One box takes an event's ID or an object's, since whoever is asking rarely knows which they have. */
async function search({ id, live: _, ...filter }) {
  const page = await get("events", { ...filter, event_id: id });
  return id && page.items.length === 0 ? get("events", { ...filter, object_id: id }) : page;
}

export async function events(query, status) {
  const page = await search(query);
  const unusable = query.id && page.items.length === 0 ? (await get("quarantine", { event_id: query.id })).items : [];
  const input = (label, name, placeholder) => field(label, name, { value: query[name] ?? "", placeholder });
  const filters = form(
    ".filters",
    (fields) => go("events", filled({ ...fields, live: query.live })),
    input("Event or object ID", "id", "evt_…, in_…"),
    input("Type", "type", "invoice.*"),
    choice("Source", "source", named(status.sources, "All"), query.source),
    input("Account", "account", ""),
    input("Since", "since", "2h or a date"),
    input("Until", "until", "now"),
    h("button.primary", {}, "Search"),
  );
  const columns = {
    Event: (event) => eventLink(event.event_key, event.event_id),
    Type: (event) => event.type,
    Object: (event) => code(event.object_id),
    Source: (event) => event.source,
    Deliveries: (event) => (event.deliveries > 1 ? badge("duplicate", `${event.deliveries} times`) : "1"),
    Received: (event) => ago(event.received_at),
  };
  const link = (text, change) =>
    h("a.button", { href: `#/events?${new URLSearchParams(filled({ ...query, ...change }))}` }, text);
  return [
    heading(
      "Events",
      "Everything that was signed and answered with a 200.",
      link(query.live ? "Stop following" : "Follow live", { live: query.live ? "" : "1", cursor: "" }),
    ),
    card(null, filters),
    unusable.map((entry) => notice("warn", `This arrived, but was quarantined: ${entry.reason}`)),
    card(null, table(columns, page.items, "No event matches.")),
    page.next && h(".tools", {}, link("Older", { cursor: page.next, live: "" })),
  ];
}
