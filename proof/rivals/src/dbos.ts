// One DBOS workflow for each event. The event's ID is the workflow's, so a duplicate starts nothing.
import { DBOS } from "@dbos-inc/dbos-sdk";
import pg from "pg";
import { receive, type StripeEvent, setting, UPSERT } from "./stripe.js";

const database = new pg.Pool({ connectionString: setting("DATABASE_URL"), max: 16 });

const record = DBOS.registerWorkflow(
  async (event: StripeEvent): Promise<void> => {
    const { id, customer, amount } = event.data.object;
    const upsert = async (): Promise<void> => {
      await database.query({ name: "upsert", text: UPSERT, values: [id, customer, amount] });
    };
    await DBOS.runStep(upsert, { name: "upsert" });
  },
  { name: "record" },
);

DBOS.setConfig({
  name: "rival",
  systemDatabaseUrl: setting("DATABASE_URL"),
  systemDatabasePoolSize: 32,
  logLevel: "error",
  enableOTLP: false,
  runAdminServer: false,
});
await DBOS.launch();
await receive((event) => DBOS.startWorkflow(record, { workflowID: event.id })(event));
