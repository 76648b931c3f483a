// Hands a dashboard's JSON to Grafana's libraries, as Grafana's application does, and reports what they make of it.

const { data, runtime, scenes } = grafana;
const theme = data.createTheme();
// Colours are reported by the names that the dashboard gives them.
theme.visualization.getColorByName = (name) => name;

const first = (stream) => new Promise((next, error) => grafana.from(stream).subscribe({ next, error }));
const interpolate = (text, scoped, format) =>
  scenes.sceneGraph.interpolate(window.__grafanaSceneContext, text, scoped, format);

data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((each) => ({ id: each.id, transformation: () => each })),
);
data.standardFieldConfigEditorRegistry.setInit(() =>
  ["unit", "min", "max", "decimals", "noValue", "color", "thresholds", "mappings", "links"].map((id) => ({
    id,
    path: id,
    process: data.identityOverrideProcessor,
    shouldApply: () => true,
  })),
);
runtime.setTemplateSrv({ replace: interpolate, getVariables: () => [], containsTemplate: (text) => text.includes("$") });
runtime.setRunRequest((source, request, query = (asked) => source.query(asked)) =>
  grafana.from(
    first(query(request)).then(({ data: frames, errors }) => {
      const isExemplar = (frame) => frame.meta?.dataTopic === "annotations";
      const [series, annotations] = [frames.filter((frame) => !isExemplar(frame)), frames.filter(isExemplar)];
      return { state: errors ? "Error" : "Done", series, annotations, errors, request, timeRange: request.range };
    }),
  ),
);

function connect(site) {
  const jsonData = { ...site.jsonData, timeInterval: `${site.scrapeS}s` };
  const settings = (type) => ({ uid: type, name: type, type, isDefault: true, access: "proxy", meta: {}, jsonData });
  runtime.setBackendSrv({
    fetch: (request) => grafana.from(answer(request, site).then((body) => ({ status: 200, data: body }))),
  });
  const prometheus = new grafana.PrometheusDatasource(settings("prometheus"));
  runtime.setDataSourceSrv({
    get: async () => prometheus,
    getInstanceSettings: () => settings("prometheus"),
    getList: ({ pluginId }) => [settings(pluginId)],
  });
}

function variable({ type, current, query, multi, ...rest }) {
  const state = { ...rest, value: current?.value ?? "", text: current?.text ?? "", isMulti: multi, options: [] };
  if (type === "query") return new scenes.QueryVariable({ ...state, query });
  if (type === "textbox") return new scenes.TextBoxVariable(state);
  return new scenes.DataSourceVariable({ ...state, pluginId: query, defaultOptionEnabled: true });
}

async function until(condition) {
  const deadline = Date.now() + 60_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`waited a minute for ${condition}`);
    await new Promise((resume) => setTimeout(resume, 5));
  }
}

let close = () => {};

// Opens the dashboard at an address such as /d/UID?from=1&to=2&var-run=a, and returns its variables and links.
async function openDashboard({ board, address, site }) {
  close();
  connect(site);
  runtime.locationService.push(address);
  const variables = (board.templating.list ?? []).map(variable);
  const scene = (window.__grafanaSceneContext = new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange(board.time),
    $variables: new scenes.SceneVariableSet({ variables }),
    body: new scenes.SceneFlexLayout({ children: [] }),
  }));
  const sync = new scenes.UrlSyncManager();
  sync.initSync(scene);
  sync.cleanUp(scene);
  const stops = [scene, ...variables].map((each) => each.activate());
  close = () => stops.forEach((stop) => stop());
  await until(() => !variables.some((each) => scene.state.$variables.isVariableLoadingOrWaitingToUpdate(each)));
  const failed = variables.find((each) => each.state.error);
  if (failed) throw new Error(`${failed.state.name}: ${failed.state.error.message ?? failed.state.error}`);
  const byName = (read) => Object.fromEntries(variables.map((each) => [each.state.name, read(each)]));
  const addressOf = ({ url, keepTime, includeVars }) => {
    const kept = [keepTime && "${__url_time_range}", includeVars && "${__all_variables}"].filter(Boolean);
    return interpolate(data.urlUtil.appendQueryToUrl(url, kept.join("&")));
  };
  return {
    chosen: byName((each) => each.state.value),
    offered: byName((each) => (each.state.options ?? []).map((option) => option.value)),
    links: Object.fromEntries(board.links.map((link) => [link.title, addressOf(link)])),
  };
}

function describe(field, frame, frames) {
  const isMapped = field.config.mappings?.length;
  const cells = field.values.map((value, valueRowIndex) => {
    const { text, color } = field.display(value);
    const links = field.getLinks({ valueRowIndex }).map((link) => link.href);
    return { value: isMapped && value != null ? text : value, text, colour: color, links };
  });
  return { name: data.getFieldDisplayName(field, frame, frames), type: field.type, isMapped, cells };
}

// Runs a panel of the open dashboard, and returns its fields; and for a stat panel, what it shows.
async function runPanel(panel) {
  const { datasource, targets: queries, maxDataPoints = 1000, transformations = [], fieldConfig } = panel;
  const runner = new scenes.SceneQueryRunner({ datasource, queries, maxDataPoints });
  const $data = new scenes.SceneDataTransformer({ $data: runner, transformations });
  const holder = new scenes.SceneFlexItem({ $data });
  window.__grafanaSceneContext.state.body.setState({ children: [holder] });
  const stop = holder.activate();
  await until(() => ["Done", "Error"].includes($data.state.data?.state));
  stop();
  const { series, annotations = [], errors } = $data.state.data;
  if (errors?.length) throw new Error(`${panel.title}: ${errors[0].message}`);
  const options = { fieldConfig, theme, replaceVariables: interpolate };
  const [frames, exemplars] = [series, annotations].map((each) => data.applyFieldOverrides({ ...options, data: each }));
  for (const field of frames.flatMap((frame) => frame.fields)) field.display = data.getDisplayProcessor({ field, theme });
  const described = (list) => list.map((frame) => frame.fields.map((field) => describe(field, frame, list)));
  const { reduceOptions } = panel.options;
  const figures = reduceOptions ? data.getFieldDisplayValues({ ...options, data: frames, reduceOptions }) : [];
  return {
    frames: described(frames),
    exemplars: described(exemplars),
    figures: figures.map(({ display: { title, text, numeric, color }, view }) => ({ title, text, numeric, color, found: !!view })),
  };
}
