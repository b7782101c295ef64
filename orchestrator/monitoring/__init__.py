"""Read-only views of a plant: status, timelines, result exports, the report and Prometheus."""
