from splitserve_operator.cli import main

main()
