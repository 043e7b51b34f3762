"""One module per subcommand, with `register_command` and `execute_command`, which returns the exit status."""
