"""Lets `python -m starsd_vllm.cli` stand for the `starsd` command."""

import sys

from starsd_vllm.cli import main

sys.exit(main())
