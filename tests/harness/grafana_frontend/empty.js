// Takes the place of @grafana/assistant, which only editors use.
module.exports = {};
