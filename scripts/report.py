"""The same as `rl-torch report`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
