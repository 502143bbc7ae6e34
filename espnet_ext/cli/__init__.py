"""The `espnet-ext` command: arguments and exit codes."""
