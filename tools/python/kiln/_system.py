"""What loading a module takes from the operating system. Each system's file defines the same names."""

import sys

if sys.platform == "win32":
    from kiln import _system_windows as system
else:
    from kiln import _system_linux as system

__all__ = ["system"]
