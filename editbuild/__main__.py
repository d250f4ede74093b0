from editbuild.cli import main

main()
