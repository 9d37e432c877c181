from warmcell.cli import main

main(prog_name="warmcell")
