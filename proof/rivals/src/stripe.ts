// What every rival has in common: the endpoint, and the effect.
import cluster from "node:cluster";
import { createHmac, timingSafeEqual } from "node:crypto";
import Fastify from "fastify";
import type { QueryConfig } from "pg";

export interface StripeEvent {
  id: string;
  type: string;
  data: { object: Payment };
}

export interface Payment {
  id: string;
  customer: string;
  amount: number;
}

/** A variable that the benchmark sets. */
export function setting(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`${name} is not set`);
  return value;
}

/** The table that each step writes. There is one step, or three in the trial of chains. */
export const STEPS: string[] = process.env.CHAIN ? ["step_1", "step_2", "payments"] : ["payments"];

/** The effect, as a prepared statement. */
export function upsert(table: string, { id, customer, amount }: Payment): QueryConfig {
  const text = `insert into ${table} (id, customer, amount) values ($1, $2, $3)
    on conflict (id) do update set applied = ${table}.applied + 1`;
  return { name: table, text, values: [id, customer, amount] };
}

const SECRET = setting("STRIPE_SECRET");
const TOLERANCE_SECONDS = 300;

function isSigned(header: string, body: Buffer): boolean {
  const entries = header.split(",");
  const time = entries.find((entry) => entry.startsWith("t="))?.slice(2);
  if (!(Math.abs(Date.now() / 1000 - Number(time)) <= TOLERANCE_SECONDS)) return false;
  const expected = createHmac("sha256", SECRET).update(`${time}.`).update(body).digest();
  return entries.some((entry) => {
    const offered = entry.startsWith("v1=") && Buffer.from(entry.slice(3), "hex");
    return offered && offered.length === expected.length && timingSafeEqual(offered, expected);
  });
}

/** Answers 200 once `keep` has made the event durable. */
export async function receive(keep: (event: StripeEvent, body: Buffer) => Promise<unknown>): Promise<void> {
  const app = Fastify();
  app.addContentTypeParser("application/json", { parseAs: "buffer" }, (_request, body, done) => done(null, body));
  app.post<{ Body: Buffer }>("/hooks/billing", async ({ headers, body }, reply) => {
    if (!isSigned(String(headers["stripe-signature"]), body)) return reply.code(401).send();
    await keep(JSON.parse(body.toString()), body);
    return reply.send();
  });
  await app.listen({ host: "127.0.0.1", port: Number(setting("PORT")), backlog: 4096 });
  if (cluster.isPrimary) console.log("listening");
}
