"""The `nybble` command and its subcommands."""
