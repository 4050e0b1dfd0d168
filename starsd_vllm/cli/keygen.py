"""Write the keys with which a service and its engines know each other.

A tenant is a team whose engines share one key. The first call for a folder also writes the
service's own key.
"""

from __future__ import annotations

import argparse
from pathlib import Path

_EXAMPLES = """\
For example:

  starsd keygen keys --tenant search
  starsd serve DRAFT_MODEL --host 0.0.0.0 --keys keys
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        help="The folder for the keys, which you then give to starsd serve --keys.",
    )
    parser.add_argument(
        "--tenant", metavar="NAME", required=True, help="The tenant that the new key is for."
    )


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.security.keys import create_tenant

    path = create_tenant(args.folder.expanduser(), args.tenant)
    print(f"Wrote {path}. Copy it to the tenant's engines, and set STARSD_KEY_FILE there.")
    print(f"Start the service with --keys {args.folder}. Deleting {path} revokes the tenant.")
