// One DBOS workflow for each event. The event's ID is the workflow's, so a duplicate starts nothing.
import { DBOS } from "@dbos-inc/dbos-sdk";
import pg from "pg";
import { receive, STEPS, type StripeEvent, setting, upsert } from "./stripe.js";

const database = new pg.Pool({ connectionString: setting("DATABASE_URL"), max: 16 });

const record = DBOS.registerWorkflow(
  async (event: StripeEvent): Promise<void> => {
    for (const table of STEPS) {
      const step = async (): Promise<void> => {
        await database.query(upsert(table, event.data.object));
      };
      await DBOS.runStep(step, { name: table });
    }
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
