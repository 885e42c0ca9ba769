// A verifier in front of Restate, and the service that Restate calls. The event's ID is the idempotency key.
import { createServer } from "node:http2";
import { type Context, createEndpointHandler, service } from "@restatedev/restate-sdk";
import pg from "pg";
import { Pool } from "undici";
import { receive, STEPS, type StripeEvent, setting, upsert } from "./stripe.js";

const database = new pg.Pool({ connectionString: setting("DATABASE_URL"), max: 16 });

// A step is recorded before the next begins. The last is not wrapped in `context.run`: that would cost a journal entry,
// and it could still repeat after a crash.
async function record(context: Context, event: StripeEvent): Promise<void> {
  for (const table of STEPS) {
    const step = async (): Promise<void> => {
      await database.query(upsert(table, event.data.object));
    };
    await (table === STEPS.at(-1) ? step() : context.run(table, step));
  }
}

const services = [service({ name: "payments", handlers: { record } })];
const port = Number(setting("SERVICE_PORT"));
await new Promise<void>((resolve) => {
  createServer(createEndpointHandler({ services })).listen(port, "127.0.0.1", resolve);
});

const registered = await fetch(`${setting("RESTATE_ADMIN_URL")}/deployments`, {
  method: "POST",
  headers: { "content-type": "application/json" },
  body: JSON.stringify({ uri: `http://127.0.0.1:${port}` }),
});
if (!registered.ok) throw new Error(`Restate refused the service: ${await registered.text()}`);

const restate = new Pool(setting("RESTATE_INGRESS_URL"));
await receive(async (event, body) => {
  const headers = { "content-type": "application/json", "idempotency-key": event.id };
  const answer = await restate.request({ method: "POST", path: "/payments/record/send", headers, body });
  await answer.body.dump();
  if (answer.statusCode !== 202) throw new Error(`Restate answered ${answer.statusCode}`);
});
