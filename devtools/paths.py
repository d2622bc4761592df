"""Places in the checkout."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"
CHART = ROOT / "charts/gpufence"
EXAMPLES = ROOT / "deploy/examples"
GPUFENCE = Path(sys.executable).with_name("gpufence")
