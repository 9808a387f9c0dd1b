from opserve.cli import main

main()
