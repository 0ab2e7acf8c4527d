"""The same as `rl-torch sweep`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
