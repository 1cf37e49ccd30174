"""Runs at the end of `import torch`, through the entry point that Intel's bridge also uses."""

import importlib
import os
import sys

from . import idle_card, no_cuda, settings
from .findings import report


class _BridgeNotImported:
    """Explains the import of `torch.hpu` that fails when a script uses the device without the bridge."""

    @staticmethod
    def find_spec(name: str, *_: object, **_options: object) -> None:
        # importlib.util.find_spec only asks.
        if name == "torch.hpu" and sys._getframe(2).f_code.co_name != "find_spec":
            report(
                "bridge-not-imported",
                "error",
                "the HPU is used before Intel's bridge is imported, and in this mode `import torch` does not load it",
                "add `import habana_frameworks.torch.core as htcore` after `import torch`",
            )


def on_torch_import() -> None:
    no_cuda.install()
    idle_card.watch()
    wanted = {"1": True, "0": False}.get(os.environ.get("PT_HPU_AUTOLOAD", ""), not settings.lazy_requested())
    if wanted and settings.release_from(1, 18):
        importlib.import_module("habana_frameworks.torch")
    else:
        sys.meta_path.append(_BridgeNotImported)
