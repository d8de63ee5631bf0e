// A small client for Toolcell's HTTP API. It needs Node 18 or later, and no packages.

const base = process.env.TOOLCELL_URL ?? "http://127.0.0.1:8080";

/** Sends one request. If it fails, the error's `problem` has the problem details. */
export async function request(method, path, { json, body, headers, signal } = {}) {
  const response = await fetch(base + path, {
    method,
    signal,
    body: json ? JSON.stringify(json) : body,
    headers: {
      Authorization: `Bearer ${process.env.TOOLCELL_TOKEN}`,
      ...(json && { "Content-Type": "application/json" }),
      ...headers,
    },
  });
  if (!response.ok) throw failure(await response.json());
  return response;
}

/** Calls a tool, and waits through any approval. Check `outcome` on the call that it returns. */
export async function call(tool, options) {
  const made = await (await request("POST", toolPath(tool, options), options)).json();
  let call = made;
  // Each wait is short, since fetch gives up on an answer after five minutes.
  while (["PENDING_APPROVAL", "RUNNING"].includes(call.outcome)) {
    const wait = `/v1/calls/${made.call_id}/wait?timeout_seconds=30`;
    const { headers, signal } = options;
    call = await (await request("GET", wait, { headers, signal })).json();
  }
  return call;
}

/** Calls a tool, and yields `[name, data]` for each event. The last event is "call". */
export async function* stream(tool, options) {
  const headers = { ...options.headers, Accept: "text/event-stream" };
  const response = await request("POST", toolPath(tool, options), { ...options, headers });
  let unread = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const events = (unread + text).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const [, name, data] = event.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (name === "error") throw failure(JSON.parse(data));
      if (name) yield [name, JSON.parse(data)];
      if (name === "call") return;
    }
  }
  throw new Error("The connection closed before the call ended.");
}

function toolPath(tool, { query }) {
  return `/v1/tools/${encodeURIComponent(tool)}?${new URLSearchParams(query)}`;
}

function failure(problem) {
  return Object.assign(new Error(problem.detail), { problem });
}
