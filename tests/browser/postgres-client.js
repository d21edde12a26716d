// Copies, prepares and cancels with node-postgres.

import { pipeline } from "node:stream/promises";
import pg from "pg";
import streams from "pg-copy-streams";

const [db, watcher] = [new pg.Client({ ssl: true }), new pg.Client()];
await Promise.all([db.connect(), watcher.connect()]);
await db.query("CREATE TEMPORARY TABLE numbers (n int)");
await pipeline(["1\n".repeat(100_000)], db.query(streams.from("COPY numbers FROM STDIN")));
const chunks = await db.query(streams.to("COPY numbers TO STDOUT")).toArray();
console.log(`copied ${chunks.join("").length / 2}`);

const sums = [];
for (const n of [0, 1, 2]) {
  sums.push((await db.query({ name: "next", text: "SELECT $1::int + 1 AS sum", values: [n] })).rows[0].sum);
}
console.log(`prepared ${sums.join(" ")}`);

const sleep = db.query(new pg.Query("SELECT pg_sleep(999)"));
const failed = new Promise((resolve) => sleep.on("error", resolve));
while (!(await watcher.query("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")).rowCount);
new pg.Client().cancel(db, sleep);
globalThis.error = await failed;
console.log(globalThis.error.code);
console.log((await db.query("SELECT current_user")).rows[0].current_user);
