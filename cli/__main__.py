from convserve.cli.main import main

main()
