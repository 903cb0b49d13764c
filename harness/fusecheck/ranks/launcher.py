"""torchrun, made to die with its caller even while it is still importing torch."""

import sys

from .keeper import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    from torch.distributed.run import main

    main(sys.argv[1:])
