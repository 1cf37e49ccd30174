"""Print, as JSON, the packages that this interpreter can import, and the folders that hold them."""

import sys

# With -c the working folder comes first, and a user's own json.py would be found there.
sys.path = [entry for entry in sys.path if entry]

import json  # noqa: E402
import os  # noqa: E402
from importlib import metadata  # noqa: E402

versions: dict[str, str] = {}
for distribution in metadata.distributions():
    name = (distribution.metadata["Name"] or "").lower().replace("_", "-").replace(".", "-")
    # Of two versions, Python imports the first.
    if name and distribution.version:
        versions.setdefault(name, distribution.version)

folders = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")) and os.path.isdir(entry)]
print(json.dumps({"python": sys.version, "versions": versions, "folders": folders}))
