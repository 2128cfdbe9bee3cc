"""python -m kiln.nnunet FOLDER -o MODULE"""

import argparse
import sys

from kiln._errors import KilnError
from kiln.nnunet import compile


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kiln.nnunet",
        description="Compiles a trained nnU-Net into a module for kiln-segment.",
        epilog="Any other flags go to `kiln compile`, such as --target, --arch and --precision.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", help="holds plans.json, dataset.json and a folder for each fold")
    parser.add_argument("-o", "--output", required=True, help="the module to write")
    parser.add_argument("-f", "--folds", nargs="+", help="numbers, or 'all' (default: those present)")
    parser.add_argument("--checkpoint", default="checkpoint_final.pth", help="(default: %(default)s)")
    parser.add_argument("--step-size", type=float, default=0.5, help="in windows (default: %(default)s)")
    mirroring = parser.add_mutually_exclusive_group()
    mirroring.add_argument(
        "--mirror",
        type=lambda text: [int(axis) for axis in text.split(",")],
        metavar="0,1,2",
        help="the axes to flip (default: the checkpoint's)",
    )
    mirroring.add_argument("--no-mirror", dest="mirror", action="store_const", const=(), help="flip none")
    arguments, flags = parser.parse_known_args()
    try:
        compile(**vars(arguments), flags=flags)
    except KilnError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
