"""The `pulmo` command: parse, call one pipeline, print."""
