import { filled, get, isOperator, post } from "./api.js";
import {
  ago,
  ask,
  badge,
  button,
  card,
  choice,
  code,
  eventLink,
  field,
  form,
  go,
  h,
  heading,
  named,
  notice,
  number,
  prose,
  table,
} from "./ui.js";

const FETCHES = {
  Source: (fetch) => h("b", {}, fetch.source),
  Kind: (fetch) => `${fetch.purpose} of ${fetch.objects ? "subscriptions" : "events"}`,
  State: (fetch) => [badge(fetch.state), fetch.error && h("p.error", {}, prose(fetch.error))],
  Listed: (fetch) => number(fetch.seen),
  New: (fetch) => number(fetch.missing),
  Started: (fetch) => ago(fetch.created_at),
};

export async function reconcile(_query, status) {
  const compare = form(
    ".filters",
    async (fields) => go(`report/${(await post("reconciliations", filled(fields))).id}`),
    choice("Source", "source", named(status.sources, "All")),
    field("Since", "since", { value: "24h", required: true }),
    field("Until", "until", { placeholder: "1m" }),
    h("button.primary", {}, "Compare"),
  );
  return [
    heading("Reconcile", "Lines up the provider's events, the inbox, and what each effect did."),
    isOperator() && card("New comparison", compare),
    card("Fetches", table(FETCHES, (await get("backfills")).items, "Nothing has been fetched.")),
  ];
}

export async function report(_query, _status, id) {
  const { since, until, is_complete, is_cut, listings, unlisted, differences } = await get(`reconciliations/${id}`);
  const repairable = differences.filter(({ kind }) => kind !== "unfinished").length;
  const repair = () =>
    ask(
      { title: "Repair", text: `Differences to backfill or replay: ${number(repairable)}.`, verb: "Repair" },
      async (fields) => {
        await post(`reconciliations/${id}/repair`, fields);
        go("reconcile");
      },
    );
  const columns = {
    Difference: ({ kind }) => badge("held", kind.replace("_", " ")),
    ID: ({ id, event_key }) => (event_key ? eventLink(event_key, id) : code(id)),
    Source: ({ source }) => source,
    Effect: ({ effect }) => effect ?? "–",
    Detail: ({ detail }) => prose(detail),
  };
  const [from, to] = [since, until].map((time) => new Date(time).toLocaleString());
  return [
    heading(
      "Differences",
      `From ${from} to ${to}`,
      isOperator() && repairable > 0 && button("Repair", repair, ".primary"),
    ),
    unlisted.length > 0 && notice("plain", `Not compared with a provider: ${unlisted.join(", ")}`),
    listings.map(
      ({ source, state, error }) =>
        state === "cancelled" && notice("bad", `${source} could not be listed: ${error ?? "cancelled"}`),
    ),
    is_cut && notice("warn", "There are more. Repair these, or compare a shorter time."),
    is_complete
      ? card(null, table(columns, differences, "No difference was found."))
      : h(".unfinished", {}, card("The fetcher is asking the provider", table(FETCHES, listings))),
  ];
}
