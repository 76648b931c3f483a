apiVersion: v2
name: fr-otel
description: Scraping, alerts, paging and dashboards for PyTorch jobs that run with fr-otel
type: application
version: 0.2.0
appVersion: 0.2.0
