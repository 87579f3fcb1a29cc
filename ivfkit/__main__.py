from ivfkit.cli.main import run

run()
