"""The same as `rl-torch train`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
