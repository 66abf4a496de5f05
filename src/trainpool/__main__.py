from trainpool.cli import main

main()
