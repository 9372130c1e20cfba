"""One exporter for each file format. docs/architecture.md says how to add one."""
