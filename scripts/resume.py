"""The same as `rl-torch resume`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["resume", *sys.argv[1:]])
