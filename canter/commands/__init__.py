"""One module per `canter` subcommand, each with `main(arguments)`."""
