"""What the stages store. docs/formats.md describes it."""
