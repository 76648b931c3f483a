from fr_otel.commands.cli.main import main

main()
