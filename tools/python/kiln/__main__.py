"""The wheel's commands, which hand over to the real ones."""

import os
import signal
import sys

from kiln._compiler import find_program


def main(program: str = "kiln") -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(find_program(program), [program, *sys.argv[1:]])


def segment() -> None:
    main("kiln-segment")


if __name__ == "__main__":
    main()
