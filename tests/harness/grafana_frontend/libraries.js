// What the bundle holds. After a change here or in package.json, delete .servers/bin/grafana.js.
export * as data from "@grafana/data";
export * as runtime from "@grafana/runtime";
export * as scenes from "@grafana/scenes";
export { PrometheusDatasource } from "@grafana/prometheus";
export { from } from "rxjs";
