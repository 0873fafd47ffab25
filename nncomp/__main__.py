from nncomp.cli import main

main()
