"""Convert every model in a folder to float16: python scripts/batch_example.py MODELS OUTPUT

Run it again, and only what has changed is converted.
"""

import sys

import converter

if len(sys.argv) != 3:
    sys.exit(__doc__)

result = converter.batch(sys.argv[1], sys.argv[2], dtype="float16", max_shard_size="2GB")
for job in result.jobs:
    print(f"{job.status}: {job.error or job.files[-1]}")
sys.exit(1 if result.failed else 0)
