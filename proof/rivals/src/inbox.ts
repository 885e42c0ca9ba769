// A hand-written inbox with no broker: grouped inserts, and worker loops that take rows with SKIP LOCKED.
import cluster from "node:cluster";
import { once } from "node:events";
import { availableParallelism } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { receive, type StripeEvent, setting } from "./stripe.js";

// One process for each core, each with one insert in flight, was the fastest of the set-ups tried.
const PROCESSES = Math.min(availableParallelism(), 4);
const WRITERS = 1;
const WORKERS = Number(setting("WORKERS"));
const ROWS = 100;
/** Autovacuum comes once a minute, and until then each take would walk the entries of finished rows. */
const VACUUM_EVERY = 10_000;
/** After a take of so many rows, the workers let more gather. At lower rates an insert wakes one at once. */
const BUSY = 25;
const GATHER_MILLISECONDS = 10;

const pool = new pg.Pool({ connectionString: setting("DATABASE_URL"), max: WRITERS + WORKERS, idleTimeoutMillis: 0 });

// The queue is a narrow table of its own, so that finishing an event does not write its body again.
const SCHEMA = `
  create table if not exists inbox (
    id text primary key, type text not null, received_at timestamptz not null default now(),
    body bytea compression lz4 not null
  );
  create table if not exists queue (place bigint generated always as identity primary key, id text not null)`;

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

/** The workers that found nothing more to take. */
const asleep: (() => void)[] = [];
let waiting: Waiting[] = [];
let writers = 0;
let inserts = 0;
let taken = 0;
let gathering = 0;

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
    if (gathering === 0) asleep.pop()?.();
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
    taken += rows.length;
    if (taken >= VACUUM_EVERY) {
      taken = 0;
      await client.query("vacuum (index_cleanup on, truncate off, skip_locked) queue");
    }
    if (rows.length === ROWS) asleep.pop()?.();
    else if (rows.length >= BUSY) {
      gathering++;
      await sleep(GATHER_MILLISECONDS);
      gathering--;
    } else if (seen === inserts) await new Promise<void>((wake) => asleep.push(wake));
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

if (cluster.isPrimary) {
  await pool.query(SCHEMA);
  await pool.end();
  await Promise.all(Array.from({ length: PROCESSES }, () => once(cluster.fork(), "listening")));
  console.log("listening");
} else {
  for (let worker = 0; worker < WORKERS / PROCESSES; worker++) void work();
  await receive(keep);
}
