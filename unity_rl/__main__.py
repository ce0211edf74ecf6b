from unity_rl.cli.main import run

if __name__ == "__main__":
    run()
