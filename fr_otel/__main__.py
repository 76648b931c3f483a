from fr_otel.cli.main import main

main()
