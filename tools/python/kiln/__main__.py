"""The wheel's `kiln` command, which hands over to the real one."""

import os
import signal
import sys

from kiln._compiler import find_program


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(find_program(), ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
