"""Hugging Face's `config.json` as a target: the classes that it describes, and the files that they load.

`configs` finds and reads the file, and imports no library. `building` makes the models, within the limits of
`guards`, and `saving` says what `from_pretrained` wants of each.
"""
