"""Writes the tests' random network, at the released widths, to the folder given."""

import sys
from pathlib import Path
from unittest import mock

import networks

from metafit.models.pfafn import Pfafn

if __name__ == "__main__":
    with mock.patch.object(networks, "Pfafn", return_value=Pfafn()):
        networks.save_checkpoint(networks.narrow_network("pfafn"), Path(sys.argv[1]))
