"""The `dualutils` command and its subcommands."""
