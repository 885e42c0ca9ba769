import { filled, get, isOperator, post } from "./api.js";
import {
  ago,
  ask,
  badge,
  button,
  card,
  choice,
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

const COLUMNS = {
  "To fire": ["added", "replaced", "redone"],
  "Already done": ["finished"],
  Blocked: ["blocked"],
  "Left alone": ["in_doubt", "underway"],
  Closed: ["closed"],
  Skipped: ["skipped"],
};

const sum = (counts, verdicts) => verdicts.reduce((total, verdict) => total + (counts[verdict] ?? 0), 0);

function scope({ filter, effects, event_keys }) {
  const parts = Object.entries(filled(filter)).map(
    ([name, value]) => `${name.replace("_", " ")} ${value.replace(/\.\d+Z$/, "Z")}`,
  );
  return [
    effects.join(", ") || "all effects",
    ...(event_keys.length ? [`${event_keys.length} chosen events`] : parts),
  ].join(" · ");
}

const start = async (request) => go(`replay/${(await post("replays", request)).id}`);

export async function replays(query, status) {
  const input = (label, name, placeholder) => field(label, name, { value: query[name] ?? "", placeholder });
  const preview = form(
    ".filters",
    ({ effect, ...filter }) => start({ filter: filled(filter), effects: effect ? [effect] : [], dry_run: true }),
    choice("Effect", "effect", named(status.effects, "All"), query.effect),
    choice("Source", "source", named(status.sources, "All"), query.source),
    input("Type", "type", "invoice.*"),
    input("Event ID", "event_id", ""),
    input("Since", "since", "2h or a date"),
    input("Until", "until", "now"),
    h("button.primary", {}, "Preview"),
  );
  const columns = {
    Replay: (replay) => h("a", { href: `#/replay/${replay.id}` }, scope(replay.request)),
    State: (replay) => badge(replay.request.dry_run ? "preview" : replay.state),
    Events: ({ progress }) => `${number(progress.handled)} of ${number(progress.total)}`,
    By: (replay) => [replay.actor, h("p.muted", {}, replay.request.note)],
    Started: (replay) => ago(replay.created_at),
  };
  return [
    heading("Replays", "Effects plan stored events again. What is done is never done twice."),
    isOperator() && card("New replay", preview),
    card("History", table(columns, (await get("replays")).items, "There has been no replay.")),
  ];
}

export async function replay(_query, _status, id) {
  const { request, progress, state } = await get(`replays/${id}`);
  const verdicts = Object.entries(progress.verdicts);
  const fires = verdicts.reduce((total, [, counts]) => total + sum(counts, COLUMNS["To fire"]), 0);
  const run = () =>
    ask({ title: "Run this replay", text: `Actions that will fire: ${number(fires)}.`, verb: "Run" }, ({ note }) =>
      start({ ...request, note, dry_run: false }),
    );
  const cancel = () =>
    ask({ title: "Cancel this replay", text: "What it has sent still arrives.", verb: "Stop it" }, (fields) =>
      post(`replays/${id}/cancel`, fields),
    );

  const counts = Object.entries(COLUMNS).map(([label, kinds]) => [label, ([, own]) => number(sum(own, kinds))]);
  const samples = {
    Event: (sample) => eventLink(sample.event_key, sample.event_id),
    Effect: (sample) => `${sample.effect}, ${sample.rule}`,
    Verdict: (sample) => badge(sample.verdict),
    Reason: (sample) => prose(sample.reason),
  };
  const done = progress.handled + progress.expired;
  const bar = h("progress", { max: Math.max(progress.total, 1), value: done, ariaLabel: "Progress" });
  return [
    heading(
      request.dry_run ? "Preview" : "Replay",
      scope(request),
      isOperator() && state === "running" && button("Cancel", cancel),
      isOperator() && state === "done" && request.dry_run && button("Run this replay", run, ".primary"),
    ),
    progress.waiting && notice("warn", `Waiting: ${progress.waiting}`),
    progress.expired > 0 &&
      notice("warn", `${number(progress.expired)} events cannot be replayed: their payloads have expired.`),
    card(null, h(".progress", {}, badge(state), bar, `${number(done)} of ${number(progress.total)} events`)),
    card(
      request.dry_run ? "What would happen" : "What happened",
      table({ Effect: ([name]) => h("b", {}, name), ...Object.fromEntries(counts) }, verdicts, "Nothing yet."),
    ),
    progress.samples.length > 0 && card("The first few", table(samples, progress.samples)),
  ];
}
