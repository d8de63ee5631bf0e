// Run this with `node main.mjs`. docs/guides/http.md shows how to set up the runtime.

import { randomUUID } from "node:crypto";
import { call, request, stream } from "./toolcell.mjs";

const { tools } = await (await request("GET", "/v1/tools")).json();
console.log("tools:", tools.map((tool) => tool.name).join(", "));

// With a key, the request can be sent again without running the tool twice.
const answer = await call("run_python", {
  json: { code: "print(6 * 7)" },
  headers: { "Idempotency-Key": randomUUID() },
});
console.log("call:", answer.outcome, answer.stdout.trim());

// Read output as it is written, and cancel the call once there is enough.
let callId;
for await (const [name, data] of stream("run_shell", { json: { command: "echo ready; sleep 20" } })) {
  if (name === "call_id") callId = data.call_id;
  if (name === "stdout") await request("POST", `/v1/calls/${callId}/cancel`);
  if (name === "call") console.log("stream:", data.outcome);
}

// Send a file, and read the one that the tool makes.
const form = new FormData();
form.append("arguments", JSON.stringify({ command: "sort names.txt > sorted.txt" }));
form.append("file", new Blob(["b\na\n"]), "names.txt");
const [sorted] = (await call("run_shell", { body: form })).files;
console.log("file:", sorted.path, JSON.stringify(Buffer.from(sorted.content, "base64").toString()));

// A workspace keeps variables and files between calls.
const opened = await request("POST", "/v1/workspaces", { json: { tool: "run_python" } });
const { workspace_id } = await opened.json();
try {
  const query = { workspace_id };
  await call("run_python", { json: { code: "total = 40" }, query });
  const next = await call("run_python", { json: { code: "print(total + 2)" }, query });
  console.log("workspace:", next.stdout.trim());
} finally {
  await request("DELETE", `/v1/workspaces/${workspace_id}`);
}

// A request that was refused throws. A call that failed does not: it has an outcome.
await request("GET", "/v1/calls/none").catch(({ problem }) => {
  console.log("error:", problem.status, problem.reason);
});
