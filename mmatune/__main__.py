from mmatune.cli import main

main()
