"""torchrun, made to die with its caller even while it is still importing torch."""

import gc
import sys

from .supervisor import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    gc.disable()  # Collecting would only slow the import.
    from torch.distributed.run import main

    gc.enable()
    main(sys.argv[1:])
