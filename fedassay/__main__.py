from fedassay.cli.main import main

main()
