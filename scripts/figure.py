"""The same as `rl-torch figure`."""

import sys

from rl_torch.cli import main

if __name__ == "__main__":
    main(["figure", *sys.argv[1:]])
