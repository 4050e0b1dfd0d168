import sys

from starsd_vllm.cli import main

sys.exit(main())
