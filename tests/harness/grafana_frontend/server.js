// Stands in for Grafana's Go server: it turns /api/ds/query into Prometheus's API, and the answer into frames.

async function askPrometheus(address, path, params, method = "POST") {
  const pairs = Object.entries(params ?? {}).filter(([, value]) => value !== undefined);
  const body = new URLSearchParams(pairs.flatMap(([key, value]) => [value].flat().map((one) => [key, one])));
  const url = `${address}/${path}`;
  const answer = await (await (method === "GET" ? fetch(`${url}?${body}`) : fetch(url, { method, body }))).json();
  if (answer.status !== "success") throw new Error(answer.error);
  return answer;
}

function frame(refId, resultType, fields, values) {
  return { schema: { refId, meta: { custom: { resultType } }, fields }, data: { values } };
}

function seriesFrame(query, resultType, series) {
  const points = series.values ?? [series.value];
  const legend = query.legendFormat?.replace(/{{(\w+)}}/g, (_, label) => series.metric[label] ?? "");
  const value = { name: series.metric.__name__ ?? "Value", type: "number", labels: series.metric };
  const fields = [{ name: "Time", type: "time" }, { ...value, config: { displayNameFromDS: legend } }];
  const numbers = points.map(([, text]) => Number(text.replace("Inf", "Infinity")));
  return frame(query.refId, resultType, fields, [points.map(([at]) => at * 1000), numbers]);
}

function exemplarFrame(query, found) {
  const all = found.flatMap((series) => series.exemplars);
  const fields = [["Time", "time"], ["Value", "number"], ["trace_id", "string"]];
  const values = [(one) => one.timestamp * 1000, (one) => Number(one.value), (one) => one.labels.trace_id];
  const named = fields.map(([name, type]) => ({ name, type, config: {} }));
  return frame(query.refId, "exemplar", named, values.map((read) => all.map(read)));
}

async function framesOf(query, fromS, toS, { address, scrapeS }) {
  const step = Math.max(scrapeS, query.intervalMs / 1000);
  const seconds = { range: Math.round(toS - fromS), interval: step, rate_interval: Math.max(step + scrapeS, 4 * scrapeS) };
  const expr = query.expr.replace(/\$__(range|interval|rate_interval)\b/g, (_, name) => `${seconds[name]}s`);
  const [start, end] = [fromS, toS].map((at) => Math.floor(at / step) * step);
  const ask = async (path, params) => (await askPrometheus(address, `api/v1/${path}`, { query: expr, ...params })).data;
  const { resultType, result } = await (query.range ? ask("query_range", { start, end, step }) : ask("query", { time: toS }));
  const frames = result.map((series) => seriesFrame(query, resultType, series));
  if (query.exemplar) frames.push(exemplarFrame(query, await ask("query_exemplars", { start, end })));
  // The server sends one frame with no fields for a query that finds nothing.
  return frames.length ? frames : [frame(query.refId, resultType, [], [])];
}

async function answer({ url, method, params, data }, site) {
  if (!url.includes("/api/ds/query")) {
    return askPrometheus(site.address, url.split("/resources/")[1], params ?? data, method);
  }
  const results = {};
  for (const query of data.queries) {
    results[query.refId] = await framesOf(query, data.from / 1000, data.to / 1000, site).then(
      (frames) => ({ frames }),
      (error) => ({ error: error.message }),
    );
  }
  return { results };
}
