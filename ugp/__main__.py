from ugp.cli.main import run

run()
