"""The same as `rl-torch evaluate`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
