"""Fails if a folder includes one that comes after it. Arguments: the tree, then its folders in order."""

import re
import sys
from pathlib import Path

INCLUDE = re.compile(r'^#include "((?:lib|passes|backends|tools|test)/.*)"', re.M)

root, folders = Path(sys.argv[1]), sys.argv[2:]
faults, checked = [], 0
for position, folder in enumerate(folders):
    # The runtime goes inside modules, so it stands apart from the compiler.
    allowed = [folder] if folder == "lib/runtime" else folders[: position + 1]
    for source in [*(root / folder).rglob("*.h"), *(root / folder).rglob("*.cpp")]:
        for header in INCLUDE.findall(source.read_text()):
            checked += 1
            if not any(header.startswith(f"{other}/") for other in allowed):
                faults.append(f"{source.relative_to(root)} includes {header}")
print("\n".join(faults) or f"{checked} includes are in order")
sys.exit(1 if faults or checked == 0 else 0)
