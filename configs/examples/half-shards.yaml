# A config can hold the command's options too. A flag overrides it.
dtype: float16
max_shard_size: 2GB
