"""What `agent --once` prints."""

import json

from gpufence.inventory import Inventory
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import print_document


def print_inventory(inventory: Inventory, output: Format) -> int:
    print_document(json.loads(inventory.encode()), output)
    if inventory.fault:
        complain(" ".join(inventory.notes or ()))
    return 0 if inventory.status in ("healthy", "warning") else REFUSED
