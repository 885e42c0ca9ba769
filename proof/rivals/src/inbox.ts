// A hand-written inbox with no broker: grouped inserts, and worker loops that take rows with SKIP LOCKED.
import cluster from "node:cluster";
import { EventEmitter, once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { receive, type StripeEvent, setting } from "./stripe.js";

const PROCESSES = Number(process.env.PROCESSES ?? 1);
const WRITERS = Number(process.env.WRITERS ?? 2);
const WORKERS = Number(setting("WORKERS"));
const ROWS = 100;
const POLL = Number(process.env.POLL ?? 0);

const pool = new pg.Pool({ connectionString: setting("DATABASE_URL"), max: WRITERS + WORKERS, idleTimeoutMillis: 0 });

// The queue is a narrow table of its own, so that finishing an event does not write its body again.
const SCHEMA = `
  create table if not exists inbox (
    id text primary key, type text not null, received_at timestamptz not null default now(),
    body bytea compression lz4 not null
  );
  create table if not exists queue (place bigint generated always as identity primary key, id text not null)
    with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000)`;

// The bodies go as one binary value, which spares both sides the escaping of an array's text.
const INSERT = `
  with new as (
    insert into inbox (id, type, body)
    select id, type, substring($3::bytea from start for length)
    from unnest($1::text[], $2::text[], $4::int[], $5::int[]) as new (id, type, start, length)
    order by id
    on conflict (id) do nothing
    returning id
  )
  insert into queue (id) table new`;

const TAKE = `
  with taken as (
    delete from queue
    where place = any (array(select place from queue order by place limit ${ROWS} for update skip locked))
    returning id
  )
  select (select convert_from(body, 'UTF8') from inbox where id = taken.id) as body from taken`;

const APPLY = `
  insert into payments (id, customer, amount) select * from unnest($1::text[], $2::text[], $3::bigint[])
  on conflict (id) do update set applied = payments.applied + 1`;

interface Waiting {
  event: StripeEvent;
  body: Buffer;
  resolve: (value: unknown) => void;
  reject: (error: unknown) => void;
}

const inserted = new EventEmitter();
let waiting: Waiting[] = [];
let writers = 0;
let inserts = 0;

/** Inserts whatever is waiting, until nothing is. */
async function write(): Promise<void> {
  while (waiting.length > 0) {
    const group = waiting;
    waiting = [];
    let end = 1;
    const starts = group.map(({ body }) => {
      end += body.length;
      return end - body.length;
    });
    const values = [
      group.map(({ event }) => event.id),
      group.map(({ event }) => event.type),
      Buffer.concat(group.map(({ body }) => body)),
      starts,
      group.map(({ body }) => body.length),
    ];
    try {
      await pool.query({ name: "insert", text: INSERT, values });
      for (const { resolve } of group) resolve(null);
    } catch (error) {
      for (const { reject } of group) reject(error);
    }
    inserts++;
    inserted.emit("rows");
  }
  writers--;
}

async function work(): Promise<never> {
  const client = await pool.connect();
  await client.query("set enable_seqscan = off; set jit = off");
  for (;;) {
    const seen = inserts;
    await client.query("begin");
    const { rows } = await client.query<{ body: string }>({ name: "take", text: TAKE });
    const payments = rows.map(({ body }) => (JSON.parse(body) as StripeEvent).data.object);
    if (payments.length > 0) {
      const values = [payments.map((p) => p.id), payments.map((p) => p.customer), payments.map((p) => p.amount)];
      await client.query({ name: "apply", text: APPLY, values });
    }
    await client.query("commit");
    if (rows.length < ROWS && POLL) await sleep(POLL);
    else if (rows.length < ROWS && seen === inserts) await once(inserted, "rows");
  }
}

function keep(event: StripeEvent, body: Buffer): Promise<unknown> {
  return new Promise((resolve, reject) => {
    waiting.push({ event, body, resolve, reject });
    // After this turn's other requests, so that they share the insert.
    if (writers < WRITERS && waiting.length === 1) {
      writers++;
      setImmediate(write);
    }
  });
}

if (cluster.isPrimary) await pool.query(SCHEMA);
if (cluster.isPrimary && PROCESSES > 1) {
  await pool.end();
  await Promise.all(Array.from({ length: PROCESSES }, () => once(cluster.fork(), "listening")));
  console.log("listening");
} else {
  for (let worker = 0; worker < WORKERS / PROCESSES; worker++) void work();
  await receive(keep);
}
