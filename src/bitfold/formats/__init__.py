"""Weight formats, on plain tensors. docs/architecture.md says how to add one."""
