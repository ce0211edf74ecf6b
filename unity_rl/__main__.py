import sys

from unity_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
